"""Small checkpoints of random weights, and all else that each model's command would download.

Each function fills a folder, and returns the command, its variables and the trunk's class.
"""

import dataclasses
import json
import os
import pickle
from unittest import mock

import numpy as np
import torch

from benchmarks.client_layer import randomise

# What a run without us needs on a CPU.
PLAIN_OPTIONS = {
    "protenix": "--trimul_kernel torch --triatt_kernel torch",
    "openfold3": "--runner-yaml ../plain.yml",
}

SEQUENCE = "MKTAYIAKQRQISFVKSHFS"
RESIDUES = [
    "ALA",
    "ARG",
    "ASN",
    "ASP",
    "CYS",
    "GLN",
    "GLU",
    "GLY",
    "HIS",
    "ILE",
    "LEU",
    "LYS",
    "MET",
    "PHE",
    "PRO",
    "SER",
    "THR",
    "TRP",
    "TYR",
    "VAL",
    "UNK",
]


def weights_of(model):
    """Halved, so that a deep stack stays in range."""
    for parameter in randomise(model).parameters():
        parameter.data *= 0.5 if parameter.dim() > 1 else 1
    return model.state_dict()


def molecule(name):
    """From the chemical components that biotite ships."""
    from biotite.interface.rdkit import to_mol
    from biotite.structure.info import residue
    from rdkit import Chem

    Chem.SetDefaultPickleProperties(Chem.PropertyPickleOptions.AllProps)
    atoms = residue(name)
    mol = to_mol(atoms)
    Chem.SanitizeMol(mol)
    for atom, label in zip(mol.GetAtoms(), atoms.atom_name, strict=True):
        atom.SetProp("name", str(label))
    return mol


def boltz(folder):
    from boltz import main
    from boltz.model.models.boltz2 import Boltz2
    from ml_collections import ConfigDict

    (folder / "mols").mkdir()
    for name in RESIDUES:
        (folder / f"mols/{name}.pkl").write_bytes(pickle.dumps(molecule(name)))
    for name in "mols.tar", "boltz2_aff.ckpt":
        (folder / name).touch()
    depths = {f"{part}_depth": 1 for part in ("atom_encoder", "token_transformer", "atom_decoder")}
    heads = {name.replace("depth", "heads"): 2 for name in depths}
    settings = {
        **{"atom_s": 16, "atom_z": 8, "token_s": 32, "token_z": 16, "num_bins": 64},
        **{"validation_args": {}, "diffusion_loss_args": {}},
        "training_args": ConfigDict(
            dict.fromkeys(
                ["max_lr", "weight_decay", "diffusion_multiplicity", "recycling_steps"], 1
            )
        ),
        "atom_feature_dim": 388,
        "validate_structure": False,
        "alpha_pae": 1.0,
        "embedder_args": {"atom_encoder_depth": 1, "atom_encoder_heads": 2},
        "score_model_args": depths
        | heads
        | {"conditioning_transition_layers": 1, "sigma_data": 16, "dim_fourier": 16},
        "confidence_model_args": {
            "pairformer_args": {"num_blocks": 1, "num_heads": 2},
            "confidence_args": {},
        },
        # The command sets these three itself.
        "msa_args": dataclasses.asdict(main.MSAModuleArgs()),
        "pairformer_args": dataclasses.asdict(main.PairformerArgsV2()),
        "diffusion_process_args": dataclasses.asdict(main.Boltz2DiffusionParams()),
    }
    with mock.patch("boltz.model.layers.initialize.trunc_normal_init_"):  # it is slow
        checkpoint = {"state_dict": weights_of(Boltz2(**settings)), "hyper_parameters": settings}
    torch.save(checkpoint | {"pytorch-lightning_version": "2.5.0"}, folder / "boltz2_conf.ckpt")
    chain = {"protein": {"id": "A", "sequence": SEQUENCE, "msa": "empty"}}
    (folder / "input.yaml").write_text(json.dumps({"sequences": [chain]}))
    command = "boltz predict ../input.yaml --cache .. --accelerator cpu --seed 0 --num_workers 0"
    command += " --recycling_steps 0 --sampling_steps 2"
    # Lightning would refuse a checkpoint that holds settings.
    return (
        command,
        {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"},
        "boltz.model.layers.pairformer.PairformerModule",
    )


def protenix(folder, preset="protenix_tiny_default_v0.5.0"):
    from biotite.structure.info import get_from_ccd
    from biotite.structure.io import pdbx

    components, molecules = pdbx.CIFFile(), {}
    for name in RESIDUES:
        components[name] = block = pdbx.CIFBlock()
        for category in "chem_comp", "chem_comp_atom", "chem_comp_bond":
            columns = get_from_ccd(category, name).items()
            block[category] = pdbx.CIFCategory({key: c.as_array(str) for key, c in columns})
        molecules[name] = mol = molecule(name)
        mol.atom_map = {atom.GetProp("name"): atom.GetIdx() for atom in mol.GetAtoms()}
        mol.ref_conf_id, mol.ref_mask = 0, np.ones(mol.GetNumAtoms(), bool)
    for name in "common", "checkpoint":
        (folder / name).mkdir()
    components.write(folder / "common/components.cif")
    (folder / "common/components.cif.rdkit_mol.pkl").write_bytes(pickle.dumps(molecules))
    for name in "clusters-by-entity-40.txt", "obsolete_release_date.csv":
        (folder / "common" / name).touch()

    from configs import configs_base, configs_data, configs_inference, configs_model_type
    from ml_collections import ConfigDict
    from protenix.config.config import parse_configs
    from protenix.model.protenix import Protenix

    settings = configs_base.configs | configs_inference.inference_configs
    settings = parse_configs(settings | {"data": configs_data.data_configs}, None, True)
    settings.update(ConfigDict(configs_model_type.model_configs[preset]))
    with mock.patch("protenix.model.modules.primitives.trunc_normal_init_"):  # it is slow
        torch.save({"model": weights_of(Protenix(settings))}, folder / f"checkpoint/{preset}.pt")
    job = {"name": "input", "sequences": [{"proteinChain": {"sequence": SEQUENCE, "count": 1}}]}
    (folder / "input.json").write_text(json.dumps([job]))
    command = f"protenix pred --input ../input.json --model_name {preset} --use_msa false"
    command += " --cycle 1 --step 2 --sample 1"
    variables = {"PROTENIX_ROOT_DIR": str(folder), "LAYERNORM_TYPE": "torch"}
    return command, variables, "protenix.model.modules.pairformer.PairformerStack"


def openfold3(folder):
    from openfold3.projects.of3_all_atom.model import OpenFold3
    from openfold3.projects.of3_all_atom.project_entry import ModelUpdate, OF3ProjectEntry

    one = {"no_blocks": 1}
    architecture = {
        "shared": {"num_recycles": 0, "diffusion": {"no_full_rollout_steps": 2}},
        "input_embedder": {"atom_attn_enc": one},
        "template": {"template_pair_stack": one},
        "msa": {"msa_module": one},
        "pairformer": {"no_blocks": 2},
        "diffusion_module": dict.fromkeys(
            ("atom_attn_enc", "diffusion_transformer", "atom_attn_dec"), one
        ),
        "heads": {"pairformer_embedding": {"pairformer": one}},
    }
    update = {"presets": ["predict"], "custom": {"architecture": architecture}}
    runner = {
        "model_update": update,
        "pl_trainer_args": {"accelerator": "cpu"},
        "data_module_args": {"num_workers": 0},
    }
    # Without us it cannot use its default Triton kernels on a CPU, and must be told so.
    memory = {"eval": {"use_triton_triangle_kernels": False}}
    plain = {"model_update": {"custom": {"settings": {"memory": memory}}}}
    (folder / "plain.yml").write_text(json.dumps(plain))
    (folder / "runner.yml").write_text(json.dumps(runner))
    settings = OF3ProjectEntry().get_model_config_with_update(ModelUpdate(**update))
    torch.save(weights_of(OpenFold3(settings)), folder / "weights.pt")
    chain = {"molecule_type": "protein", "chain_ids": ["A"], "sequence": SEQUENCE}
    (folder / "input.json").write_text(json.dumps({"queries": {"input": {"chains": [chain]}}}))
    command = "run_openfold predict --query-json ../input.json --inference-ckpt-path ../weights.pt"
    command += " --use-msa-server false --use-templates false --num-diffusion-samples 2"
    variables = {"OPENFOLD_CACHE": os.fspath(folder)}
    return command, variables, "openfold3.core.model.latent.pairformer.PairFormerStack"
