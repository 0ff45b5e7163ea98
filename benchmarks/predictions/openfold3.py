"""OpenFold3, as `run_openfold predict` 0.5.1 runs it."""

import copy

import torch
from torch import Tensor, nn

from benchmarks.predictions.chains import GAP, RESIDUE_TYPES, Chains, Features, batch_of_one, padded
from benchmarks.predictions.predictor import FEW_TRUNK_BLOCKS, Method, Predictor

ELEMENTS, TEMPLATE_SLOTS = 119, 4


class OpenFold3(Predictor):
    passes, samples = 4, 5
    matmul_precision, uses_autocast = "high", False

    def make_model(self) -> nn.Module:
        from openfold3.projects.of3_all_atom import model
        from openfold3.projects.of3_all_atom.config.model_config import model_config

        settings = copy.deepcopy(model_config)
        memory = settings.settings.memory.eval  # as the `predict` preset has it
        memory.update(chunk_size=1024, use_triton_triangle_kernels=self.is_on_gpu)
        memory.offload_inference.update(confidence_heads=True, token_cutoff=2800)
        sizes, denoiser = settings.architecture, settings.architecture.diffusion_module
        sizes.pairformer.no_blocks = self.depth(sizes.pairformer.no_blocks, FEW_TRUNK_BLOCKS)
        for stack in (
            sizes.input_embedder.atom_attn_enc,
            sizes.msa.msa_module,
            denoiser.atom_attn_enc,
            denoiser.diffusion_transformer,
            denoiser.atom_attn_dec,
            sizes.heads.pairformer_embedding.pairformer,
        ):
            stack.no_blocks = self.depth(stack.no_blocks)
        return self.with_random_weights(model.OpenFold3, settings)

    def make_features(self, tokens: int, seed: int, templates: int, msa_rows: int) -> Features:
        chains = Chains(tokens, seed, templates, msa_rows)
        return batch_of_one(self.features_of(chains))

    def features_of(self, chains: Chains) -> Features:
        no = torch.zeros(chains.tokens, dtype=torch.int32)
        mask = padded(chains.template_mask, TEMPLATE_SLOTS)
        atoms = padded(chains.template_atoms, TEMPLATE_SLOTS)
        return {
            **chains.features(RESIDUE_TYPES, ELEMENTS),
            **dict.fromkeys(("is_rna", "is_dna", "is_ligand", "is_atomized"), no),
            "is_protein": 1 - no,
            "token_mask": torch.ones(chains.tokens),
            "atom_mask": torch.ones(chains.atoms),
            "atom_to_token_index": chains.token_of_atom,
            "num_atoms_per_token": chains.atom_counts,
            "start_atom_index": chains.first_atom,
            "num_paired_seqs": torch.tensor(1),
            "template_restype": padded(chains.template_sequences, TEMPLATE_SLOTS, GAP).int(),
            "template_pseudo_beta_mask": mask,
            "template_backbone_frame_mask": mask,
            "template_pseudo_beta_coords": atoms[:, :, 3],
            "template_frame_atom_coords": atoms[:, :, :3],
        }

    def call_model(
        self, features: Features, passes: int, steps: int, samples: int
    ) -> dict[str, Tensor]:
        shared = self.model.shared
        shared.num_recycles = passes - 1
        shared.diffusion.no_full_rollout_steps = steps
        shared.diffusion.no_full_rollout_samples = samples
        _, output = self.model(features)
        return results_of(output)

    def parts(self) -> dict[str, list[Method]]:
        return {
            "trunk": [(self.model, "run_trunk")],
            "diffusion": [(self.model.sample_diffusion, "forward")],
        }


build = OpenFold3


def results_of(output: dict[str, Tensor]) -> dict[str, Tensor]:
    names = {
        "coordinates": "atom_positions_predicted",
        "plddt": "plddt_logits",
        "pae": "pae_logits",
    }
    return {ours: output[theirs][0] for ours, theirs in names.items()}
