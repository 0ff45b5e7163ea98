"""One cluster as each scheduler lists it: g01 with two V100, g02 with an A100, and c01."""

import json


def _slurm_node(name, gres, partition, **more):
    return {"name": name, "hostname": name, "gres": gres, "partitions": [partition], **more}


def _sinfo_group(name, gres, partition):
    return {
        "node": {"state": ["IDLE"]},
        "nodes": {"total": 1, "nodes": [name]},
        "features": {"total": "ib", "active": "ib"},
        "gres": {"total": gres, "used": ""},
        "partition": {"name": partition},
    }


def _pbs_node(name, **resources):
    lines = [f"resources_available.{key} = {value}" for key, value in resources.items()]
    return "\n     ".join([name, f"Mom = {name}.site", "state = free", "jobs = ", *lines]) + "\n\n"


_NODES = ("g01", "gpu:v100:2(S:0-1)", "old"), ("g02", "gpu:a100:1", "new"), ("c01", "", "cpu")
_PBS = {
    "g01": {"arch": "linux", "ngpus": 2, "gpu_model": "Tesla V100", "model": "a40"},
    "g02": {"ngpus": 1, "gpu_type": "a100_80gb", "gpu_mem": "80gb"},
    "c01": {"ngpus": 0},
}

LISTINGS = {
    "scontrol --json": json.dumps(
        {"nodes": [_slurm_node(*n, state=["IDLE"], features=["ib"]) for n in _NODES], "meta": {}},
        indent=2,
    ),
    "sinfo --json, 22.05": json.dumps(
        {"meta": {}, "nodes": [_slurm_node(*n, state="idle", state_flags=[]) for n in _NODES]}
    ),
    "sinfo --json, 23.02": json.dumps({"sinfo": [_sinfo_group(*node) for node in _NODES]}),
    "bhosts -gpu": """\
HOST_NAME  GPU_ID                MODEL  MUSED  MRSV  NJOBS  RUN  SUSP  RSV
g01             0  TeslaV100_PCIE_16GB     0M    0M      0    0     0    0
                1  TeslaV100_PCIE_16GB   1.5G    0M      1    1     0    0
g02             0   NVIDIAA10080GBPCIe     0M    0M      0    0     0    0
""",
    "lshosts -gpu": """\
HOST_NAME   gpu_id       gpu_model   gpu_driver   gpu_factor      numa_id
g01              0 TeslaV100_SXM2_    535.54.03          7.0            0
                 1 TeslaV100_SXM2_    535.54.03          7.0            1
g02              0 NVIDIAA100_SXM4    535.54.03          8.0            0
c01              -               -            -            -            -
""",
    "pbsnodes -a": "".join(_pbs_node(name, **resources) for name, resources in _PBS.items()),
    "pbsnodes -a -F json": json.dumps(
        {
            "timestamp": 1,
            "nodes": {n: {"state": "free", "resources_available": r} for n, r in _PBS.items()},
        }
    ),
    "Torque's pbsnodes -a": """\
g01
     state = free
     gpus = 2
     gpu_status = gpu[1]=gpu_id=1;gpu_product_name=Tesla V100-PCIE-16GB;gpu_mode=Default,\
gpu[0]=gpu_id=0;gpu_product_name=Tesla V100-PCIE-16GB;gpu_mode=Default,driver_ver=535.54.03

g02
     state = job-exclusive
     properties = batch,a100
     gpus = 1

c01
     state = free
""",
}
