"""Boltz-2, as `boltz predict` 2.2.1 runs it."""

import os
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from benchmarks.predictions.chains import Chains, Features, batch_of_one, padded
from benchmarks.predictions.predictor import FEW_TRUNK_BLOCKS, Method, Predictor

RESIDUE_TYPES, FIRST_RESIDUE = 33, 2  # after padding and the gap
ELEMENTS, ATOM_WINDOW, LIGAND_TYPE = 128, 32, 3
CONTACT_TYPES, UNSPECIFIED, UNSELECTED, CONTACT = 5, 0, 1, 4

WIDTHS = {"atom_s": 128, "atom_z": 16, "token_s": 384, "token_z": 128, "num_bins": 64}
EMBEDDED_FLAGS = (
    "add_method_conditioning",
    "add_modified_flag",
    "add_cyclic_flag",
    "add_mol_type_feat",
)
CONFIDENCE_FLAGS = ("add_s_to_z_prod", "add_s_input_to_s", "add_z_input_to_z")
SAMPLER = {
    "gamma_0": 0.8,
    "gamma_min": 1.0,
    "noise_scale": 1.003,
    "rho": 7,
    "step_scale": 1.5,
    "sigma_min": 0.0001,
    "sigma_max": 160.0,
    "alignment_reverse_diff": True,
    "synchronize_sigmas": True,
}
STEERING = {
    "fk_steering": False,
    "physical_guidance_update": False,
    "contact_guidance_update": True,
    "num_particles": 3,
    "fk_lambda": 4.0,
    "fk_resampling_interval": 3,
    "num_gd_steps": 20,
}


class Boltz2(Predictor):
    """`predict` takes `max_parallel_samples`, `use_potentials`, and any key of STEERING.

    `use_potentials` turns on steering and physical guidance, as the command's flag does. Contact
    guidance is always on there, and has work to do with `features(..., contacts=N)`.
    """

    passes, samples = 4, 1
    matmul_precision, uses_autocast = "highest", True
    max_parallel_samples, ligand_atoms = 5, 0

    def make_model(self) -> nn.Module:
        for variable in "CUEQ_DEFAULT_CONFIG", "CUEQ_DISABLE_AOT_TUNING":
            os.environ.setdefault(variable, "1")
        return self.with_random_weights(self.model_class(), **self.settings())

    def model_class(self) -> Any:
        from boltz.model.models import boltz2

        return boltz2.Boltz2

    def settings(self) -> dict[str, Any]:
        return self.lineage_settings() | {
            "validate_structure": False,
            "use_templates": True,
            "use_templates_v2": True,
            "template_args": {"template_dim": 64, "template_blocks": 2},
            "fix_sym_check": True,
            "cyclic_pos_enc": True,
            "bond_type_feature": True,
        }

    def lineage_settings(self) -> dict[str, Any]:
        """Those that Boltz-1 and BoltzGen take too, if with other values."""
        encoder = {"atom_encoder_depth": self.depth(3), "atom_encoder_heads": 4}
        denoiser = {
            "sigma_data": 16,
            "dim_fourier": 256,
            "conditioning_transition_layers": 2,
            "token_transformer_depth": self.depth(24),
            "token_transformer_heads": 16,
            "atom_decoder_depth": self.depth(3),
            "atom_decoder_heads": 4,
        }
        msa = {"msa_s": 64, "msa_blocks": self.depth(4), "msa_dropout": 0.0, "z_dropout": 0.0}
        confidence = {
            "pairformer_args": self.pair_stack(self.depth(8)),
            "confidence_args": {"use_separate_heads": True},
        }
        return WIDTHS | {
            "atom_feature_dim": 388,
            "embedder_args": encoder | dict.fromkeys(EMBEDDED_FLAGS, True),
            "msa_args": msa,
            "pairformer_args": self.pair_stack(self.depth(64, FEW_TRUNK_BLOCKS)) | {"v2": True},
            "score_model_args": encoder | denoiser,
            "diffusion_process_args": dict(SAMPLER),
            "confidence_model_args": confidence | dict.fromkeys(CONFIDENCE_FLAGS, True),
            "confidence_prediction": True,
            "alpha_pae": 1.0,
            "steering_args": dict(STEERING),
            "use_kernels": self.is_on_gpu,
            "training_args": SimpleNamespace(),
            "validation_args": {},
            "diffusion_loss_args": {},
        }

    @staticmethod
    def pair_stack(blocks: int) -> dict[str, Any]:
        return {"num_blocks": blocks, "num_heads": 16, "dropout": 0.0}

    def make_features(
        self, tokens: int, seed: int, templates: int, msa_rows: int, contacts: int = 0
    ) -> Features:
        chains = Chains(tokens, seed, templates, msa_rows, self.ligand_atoms)
        features = _tokens_and_atoms(chains) | _templates(chains) | _geometry(chains)
        return batch_of_one(self.adapted(features | _contacts(chains, contacts), chains))

    def adapted(self, features: Features, chains: Chains) -> Features:
        """For a relative that reads other features."""
        return features

    def call_model(
        self,
        features: Features,
        passes: int,
        steps: int,
        samples: int,
        max_parallel_samples: int | None = None,
        use_potentials: bool = False,
        **steering: Any,
    ) -> dict[str, Tensor]:
        if unknown := steering.keys() - STEERING.keys():
            raise TypeError(f"Boltz has no steering settings {sorted(unknown)}")
        potentials = dict.fromkeys(("fk_steering", "physical_guidance_update"), use_potentials)
        with mock.patch.dict(self.model.steering_args, potentials | steering):
            output = self.model(
                features,
                recycling_steps=passes - 1,
                num_sampling_steps=steps,
                diffusion_samples=samples,
                max_parallel_samples=max_parallel_samples or self.max_parallel_samples,
                run_confidence_sequentially=True,
            )
        return results_of(output)

    def parts(self) -> dict[str, list[Method]]:
        names = "template_module", "msa_module", "pairformer_module"
        trunk = [
            (module, "forward") for name, module in self.model.named_children() if name in names
        ]
        return {"trunk": trunk, "diffusion": [(self.model.structure_module, "sample")]}


build = Boltz2


def results_of(output: dict[str, Tensor]) -> dict[str, Tensor]:
    names = {"sample_atom_coords": "coordinates", "plddt": "plddt", "pae": "pae"}
    names["affinity_pred_value"] = "affinity"
    return {ours: output[theirs] for theirs, ours in names.items() if theirs in output}


def _tokens_and_atoms(chains: Chains) -> Features:
    features = chains.features(RESIDUE_TYPES, ELEMENTS, FIRST_RESIDUE)
    features["atom_to_token"] = one_hot(chains.token_of_atom, chains.tokens)
    features["atom_pad_mask"] = features["atom_resolved_mask"] = features.pop("ref_mask")
    atoms = -(-chains.atoms // ATOM_WINDOW) * ATOM_WINDOW
    for name, tensor in features.items():
        if name.startswith(("ref_", "atom_")):
            features[name] = padded(tensor, atoms)
    unset, bonds = torch.zeros_like(chains.token), features["token_bonds"]
    features["res_type"] = features.pop("restype")
    return features | {
        "mol_type": LIGAND_TYPE * chains.is_ligand,
        "modified": unset,
        "method_feature": unset,
        "cyclic_period": unset.float(),
        "token_pad_mask": torch.ones(chains.tokens),
        "token_bonds": (bonds + bonds.T)[..., None],
        "type_bonds": (bonds + bonds.T).long(),
        "token_to_rep_atom": one_hot(chains.representative_atom, atoms),
        "frames_idx": chains.frame_atoms,
        "msa_paired": padded(torch.ones(1, chains.tokens), len(chains.msa)),
    }


def _templates(chains: Chains) -> Features:
    """Boltz pads nothing, but has one empty template where it has no other."""
    mask, atoms = chains.template_mask, chains.template_atoms
    rotations = torch.linalg.qr(chains.normal(*mask.shape, 3, 3)).Q
    features = {
        "template_restype": (chains.template_sequences + FIRST_RESIDUE) * mask.long(),
        "template_frame_rot": rotations * mask[..., None, None],
        "template_frame_t": atoms[:, :, 1],
        "template_ca": atoms[:, :, 1],
        "template_cb": atoms[:, :, 3],
        "template_mask": mask,
        "template_mask_cb": mask,
        "template_mask_frame": mask,
        "visibility_ids": chains.chain.float().expand_as(mask),
    }
    features = {name: padded(tensor, 1) for name, tensor in features.items()}
    return features | {"template_restype": one_hot(features["template_restype"], RESIDUE_TYPES)}


def _geometry(chains: Chains) -> Features:
    """What the physical potentials read: some of each kind, on runs of neighbouring atoms."""
    count = 4
    runs = chains.integers(chains.atoms - 6, count) + torch.arange(6)[:, None]
    is_odd = torch.arange(count) % 2 == 1
    return {
        "rdkit_bounds_index": runs[:2],
        "rdkit_lower_bounds": torch.full((count,), 1.3),
        "rdkit_upper_bounds": torch.full((count,), 1.6),
        "rdkit_bounds_bond_mask": is_odd,
        "rdkit_bounds_angle_mask": ~is_odd,
        "chiral_atom_index": runs[:4],
        "chiral_atom_orientations": is_odd,
        "stereo_bond_index": runs[2:],
        "stereo_bond_orientations": is_odd,
        "planar_bond_index": runs,
        "connected_atom_index": runs[::5],
        "connected_chain_index": torch.zeros(2, 0, dtype=torch.long),
        "symmetric_chain_index": torch.tensor([[0], [1]]),
    }


def _contacts(chains: Chains, count: int) -> Features:
    """Forced contacts between the first two chains."""
    length, threshold = int((chains.chain == 0).sum()), 6.0
    pairs = chains.integers(length, 2, count) + torch.tensor([[0], [length]])
    is_contact = torch.zeros(chains.tokens, chains.tokens, dtype=torch.bool)
    is_contact[pairs[0], pairs[1]] = is_contact[pairs[1], pairs[0]] = True
    kinds = torch.where(is_contact, CONTACT, UNSELECTED if count else UNSPECIFIED)
    return {
        "contact_conditioning": one_hot(kinds, CONTACT_TYPES),
        "contact_threshold": threshold * is_contact,
        "contact_pair_index": chains.representative_atom[pairs],
        "contact_union_index": torch.arange(count),
        "contact_negation_mask": torch.ones(count, dtype=torch.bool),
        "contact_thresholds": torch.full((count,), threshold),
    }
