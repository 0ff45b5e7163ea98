"""Protenix's default model, as `protenix pred` 2.0.0 runs it on up to 2,560 tokens."""

import copy
import os

import torch
from torch import Tensor, nn

from benchmarks.predictions.chains import GAP, RESIDUE_TYPES, Chains, Features, padded
from benchmarks.predictions.predictor import FEW_TRUNK_BLOCKS, Method, Predictor

PRESET = "protenix_base_default_v1.0.0"
ELEMENTS, TEMPLATE_SLOTS = 128, 4


class Protenix(Predictor):
    passes, samples = 10, 5
    matmul_precision, uses_autocast, grad_mode = "high", True, torch.no_grad

    def make_model(self) -> nn.Module:
        os.environ.setdefault("LAYERNORM_TYPE", "torch")  # or it compiles its own at import
        from configs.configs_base import configs as base
        from configs.configs_data import data_configs
        from configs.configs_inference import inference_configs
        from configs.configs_model_type import model_configs
        from protenix.config.config import parse_configs
        from protenix.model import protenix

        defaults = copy.deepcopy({**base, "data": data_configs, **inference_configs})
        settings = parse_configs(defaults, fill_required_with_null=True)
        settings.update(model_configs[PRESET])
        kernels = "cuequivariance" if self.is_on_gpu else "torch"
        settings.update(triangle_attention=kernels, triangle_multiplicative=kernels)
        settings.skip_amp.update(sample_diffusion=True, confidence_head=True)
        model, denoiser = settings.model, settings.model.diffusion_module
        model.pairformer.n_blocks = self.depth(model.pairformer.n_blocks, FEW_TRUNK_BLOCKS)
        stacks = denoiser.atom_encoder, denoiser.transformer, denoiser.atom_decoder
        for stack in model.msa_module, model.confidence_head, *stacks:
            stack.n_blocks = self.depth(stack.n_blocks)
        return self.with_random_weights(protenix.Protenix, settings)

    def make_features(self, tokens: int, seed: int, templates: int, msa_rows: int) -> Features:
        chains = Chains(tokens, seed, templates, msa_rows)
        atom, owner = torch.arange(chains.atoms), chains.token_of_atom
        template_features = {
            # With no hit, the first slot is all gaps. The others are padded with zeros.
            "template_aatype": padded(chains.template_sequences, 1, GAP),
            "template_distogram": chains.template_distogram(39),
            "template_unit_vector": chains.template_directions(),
            "template_pseudo_beta_mask": chains.template_pair_mask(),
            "template_backbone_frame_mask": chains.template_pair_mask(),
        }
        return {
            **chains.features(RESIDUE_TYPES, ELEMENTS),
            **{name: padded(tensor, TEMPLATE_SLOTS) for name, tensor in template_features.items()},
            "atom_to_token_idx": owner,
            "atom_to_tokatom_idx": atom - chains.first_atom[owner],
            "distogram_rep_atom_mask": (atom == chains.representative_atom[owner]).long(),
            "is_ligand": chains.is_ligand[owner].long(),
            "has_frame": torch.ones_like(chains.token),
        }

    def call_model(
        self, features: Features, passes: int, steps: int, samples: int
    ) -> dict[str, Tensor]:
        self.model.N_cycle = passes
        self.model.configs.sample_diffusion.update(N_step=steps, N_sample=samples)
        output, _, _ = self.model(features, label_full_dict=None, label_dict=None, mode="inference")
        return {"coordinates": output["coordinate"], "plddt": output["plddt"], "pae": output["pae"]}

    def parts(self) -> dict[str, list[Method]]:
        return {
            "trunk": [(self.model, "get_pairformer_output")],
            "diffusion": [(self.model, "sample_diffusion")],
        }


build = Protenix
