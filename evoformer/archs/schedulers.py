"""Reads the lists of nodes that are not Slurm's text: its JSON, and those of LSF and PBS."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from evoformer.archs.rows import SAVE_WITH, Row, make_row
from evoformer.errors import ArchListError

_JSON_START = re.compile(r'\s*\{\s*"(?:nodes|sinfo|meta|timestamp|last_update|errors)"')
_LSF_HEADING = re.compile(r"^ *HOST_NAME +(?:GPU_)?ID +(?:GPU_)?MODEL\b", re.I | re.M)
_LSF_ROW = re.compile(r" *(?:(?P<host>\S+) +)??\d+ +(?P<model>[A-Za-z]\S*)(?: .*)?")
_PBS_NODE = re.compile(r"^ *(\S+) *\n((?:[ \t]+[\w.-]+ =.*(?:\n|\Z))+)", re.M)
_PBS_STATE = re.compile(r"^[ \t]+state = ", re.M)
_PBS_GPU_KEY = re.compile(r"gpu|accel|vntype|node_?type|properties")


def is_json_listing(text: str) -> bool:
    return bool(_JSON_START.match(text))


def read_other_listing(text: str) -> list[Row]:
    """Empty for any other text."""
    if is_json_listing(text):
        try:
            return list(_read_json(json.loads(text)))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise ArchListError(
                f"This JSON is cut off, or is not a list of nodes in a known form. {SAVE_WITH}"
            ) from None
    if heading := _LSF_HEADING.search(text):
        return _read_lsf(text[heading.start() :])
    if _PBS_STATE.search(text):
        return _read_pbs(text)
    return []


def _read_json(listing: dict[str, Any]) -> Iterator[Row]:
    if "sinfo" in listing:  # Slurm 23.02 and later group the nodes
        for group in listing["sinfo"]:
            fields = {
                "nodes": group["nodes"]["nodes"],
                "partitions": group["partition"]["name"],
                "gres": group["gres"]["total"],
                "features": group["features"]["total"],
                "state": group["node"]["state"],
                "cluster": group.get("cluster"),
            }
            yield make_row({name: _joined(value) for name, value in fields.items()})
    elif isinstance(listing["nodes"], dict):  # pbsnodes -F json
        for name, node in listing["nodes"].items():
            resources = node["resources_available"].items()
            yield _pbs_row(name, node | {f"resources_available.{k}": v for k, v in resources})
    else:
        for node in listing["nodes"]:
            keys = "partitions", "features", "gres_used", "reason"
            fields = {key: node.get(key) for key in keys} | {
                "nodes": node["name"],
                "gres": node["gres"],
                "host": node.get("hostname"),
                "cpu": node.get("architecture"),
                "state": _joined([node.get("state"), node.get("state_flags")], "+"),
            }
            yield make_row({name: _joined(value) for name, value in fields.items()})


def _joined(value: object, separator: str = ",") -> str:
    """Slurm's versions differ in which fields are lists."""
    if isinstance(value, list):
        return separator.join(filter(None, (_joined(item, separator) for item in value)))
    return "" if value is None else str(value)


def _read_lsf(text: str) -> list[Row]:
    """`bhosts -gpu` and `lshosts -gpu` have a line for each GPU. A host is named on its first."""
    models: dict[str, list[str]] = defaultdict(list)
    host = ""
    for line in text.splitlines():
        if not line.strip() or _LSF_HEADING.match(line) or line.split()[1:2] == ["-"]:
            continue
        if not (row := _LSF_ROW.fullmatch(line)) or not (host := row["host"] or host):
            raise ArchListError(
                f"The row {line.strip()[:80]!r} does not fit its heading. Save the output of "
                "`bhosts -gpu -w`."
            )
        models[host].append(row["model"])
    return [Row(nodes=name, gres=_as_gres(these)) for name, these in models.items()]


def _read_pbs(text: str) -> list[Row]:
    text = re.sub(r"\n\s*\n", "\n", text)
    nodes = _PBS_NODE.findall(text)
    if " = " in _PBS_NODE.sub("", text) or len(nodes) != len(_PBS_STATE.findall(text)):
        raise ArchListError("A node's lines are broken or lack its name. Save `pbsnodes -a` again.")
    return [
        _pbs_row(name, dict(re.findall(r"(\S+) = (.*?) *$", body, re.M))) for name, body in nodes
    ]


def _pbs_row(name: str, node: dict[str, Any]) -> Row:
    """Torque names each GPU's product. In PBS Pro, a site's own resource may, as a feature does."""
    count = str(node.get("resources_available.ngpus", node.get("gpus", 0)))
    if not count.isdecimal():  # such as "<various>", for a host whose vnodes differ
        raise ArchListError(f"{name[:80]!r} has {count[:20]!r} GPUs. Save `pbsnodes -av` instead.")
    products = re.findall(r"gpu_product_name=([^;]+)", node.get("gpu_status", ""))
    features = [
        _as_word(word)
        for key, value in node.items()
        if _PBS_GPU_KEY.search(key.lower()) and key != "gpu_status"
        for word in str(value).split(",")
    ]
    queues = node.get("queue") or node.get("resources_available.Qlist") or ""
    return Row(
        nodes=name,
        partitions=queues.replace(" ", ""),
        gres=_as_gres(products) or f"gpu:{count}",
        features=",".join(features),
        state=node.get("state", ""),
        reason=node.get("comment") or node.get("note") or "",
        cpu=node.get("resources_available.arch", "").removeprefix("linux_"),
    )


def _as_gres(products: list[str]) -> str:
    return ",".join(f"gpu:{_as_word(name)}:{count}" for name, count in Counter(products).items())


def _as_word(name: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", name.strip()).strip("_").lower()
