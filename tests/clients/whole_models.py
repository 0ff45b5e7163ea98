"""Every model whose whole predictions are tested. See benchmarks/predictions/predictor.py.

predictor = MODELS["boltz2"]("cpu", is_small=True)
features = predictor.features(tokens=20, seed=1, templates=1, msa_rows=8)
seed_everything(0)
predictor.predict(features, passes=2, steps=6, samples=2)["coordinates"]
"""

import torch
from torch.nn.functional import one_hot

from benchmarks.predictions import boltz, openfold3, protenix
from benchmarks.predictions.chains import RESIDUE_TYPES, Chains
from benchmarks.predictions.predictor import FEW_TRUNK_BLOCKS, Predictor


class Boltz2Affinity(boltz.Boltz2):
    """The second model that `boltz predict` runs, with no guidance and without its kernels."""

    passes, samples = 6, 5
    max_parallel_samples, ligand_atoms = 1, 6

    def settings(self):
        def head(blocks):
            transformer = {"token_s": 384, "num_blocks": 12, "num_heads": 8}
            return {
                "pairformer_args": {"num_blocks": self.depth(blocks), "dropout": 0.0},
                "transformer_args": transformer | {"activation_checkpointing": False},
            }

        return super().settings() | {
            "affinity_prediction": True,
            "affinity_ensemble": True,
            "affinity_mw_correction": False,
            "affinity_model_args1": head(8),
            "affinity_model_args2": head(4),
            "steering_args": boltz.STEERING | {"contact_guidance_update": False},
            "use_kernels": False,
        }

    def adapted(self, features, chains):
        return features | {
            "affinity_token_mask": chains.is_ligand.float(),
            "profile_affinity": features["res_type"].float(),
            "deletion_mean_affinity": torch.zeros(chains.tokens),
        }


class Boltz1(boltz.Boltz2):
    """`boltz predict --model boltz1`. It reads no templates. Its confidence is a second trunk."""

    uses_autocast = False

    def model_class(self):
        from boltz.model.models import boltz1

        return boltz1.Boltz1

    def settings(self):
        settings = self.lineage_settings()
        for flag in boltz.EMBEDDED_FLAGS:
            del settings["embedder_args"][flag]
        confidence = dict.fromkeys((*boltz.CONFIDENCE_FLAGS, "use_s_diffusion"), True)
        sampler = {"gamma_0": 0.605, "gamma_min": 1.107, "noise_scale": 0.901, "rho": 8}
        sampler |= {"step_scale": 1.638, "sigma_min": 0.0004, "use_inference_model_cache": True}
        return settings | {
            "atom_feature_dim": 389,
            "pairformer_args": self.pair_stack(self.depth(48, FEW_TRUNK_BLOCKS)),
            "diffusion_process_args": boltz.SAMPLER | sampler,
            "confidence_imitate_trunk": True,
            "confidence_model_args": confidence | {"confidence_args": {}},
        }

    def adapted(self, features, chains):
        return features | {
            "msa": one_hot(features["msa"], boltz.RESIDUE_TYPES),
            "pocket_feature": one_hot(torch.zeros_like(chains.token), 4),
        }


class BoltzGen(boltz.Boltz2):
    """Its design step, with its folding step's confidence head. It designs the second chain."""

    matmul_precision = "high"

    def model_class(self):
        from boltzgen.model.models.boltz import Boltz

        return Boltz

    def settings(self):
        settings = super().settings()
        for name in "steering_args", "use_templates_v2", "fix_sym_check", "cyclic_pos_enc":
            del settings[name]
        del settings["pairformer_args"]["v2"]
        flags = "add_design_mask_flag", "add_binding_specification", "add_ss_specification"
        settings["embedder_args"] |= dict.fromkeys(flags, True)
        settings["msa_args"] |= {"miniformer_blocks": False, "use_paired_feature": True}
        settings["diffusion_process_args"] |= {
            "sigma_min": 0.0004,
            "synchronize_sigmas": False,
            "sampling_schedule": "dilated",
            "time_dilation": 2.667,
            "time_dilation_start": 0.6,
            "time_dilation_end": 0.8,
        }
        return settings | {
            "use_miniformer": False,
            "checkpoint_diffusion_conditioning": True,
            "use_token_distances": True,
            "token_distance_args": {"token_distance_dim": 64, "token_distance_blocks": 2},
        }

    def adapted(self, features, chains):
        is_designed, unset = chains.chain == 1, torch.zeros_like(chains.token)
        atoms = len(features["atom_pad_mask"])
        backbone = (chains.first_atom[:, None] + torch.arange(4)).flatten()
        return features | {
            "feature_asym_id": features["asym_id"],
            "feature_residue_index": features["residue_index"],
            "cyclic": unset,
            "binding_type": unset,
            "ss_type": unset,
            "design_mask": is_designed,
            "chain_design_mask": is_designed,
            "coords": 10 * chains.normal(1, atoms, 3),
            "center_coords": 10 * chains.normal(chains.tokens, 3),
            "token_distance_mask": (~is_designed[:, None] & ~is_designed).float(),
            "token_to_bb4_atoms": one_hot(backbone, atoms),
        }

    def call_model(self, features, passes, steps, samples):
        output = self.model(
            features,
            recycling_steps=passes - 1,
            num_sampling_steps=steps,
            diffusion_samples=samples,
            run_confidence_sequentially=True,
            step_scale=1.8,
            noise_scale=0.95,
        )
        return boltz.results_of(output)


class RF3(Predictor):
    """`rf3 fold`. It has one template slot, so any more are left out."""

    passes, samples = 10, 5
    matmul_precision, uses_autocast, grad_mode = "highest", True, torch.no_grad

    def make_model(self):
        from rf3.model.layers import af3_auxiliary_heads  # noqa: F401
        from rf3.model.RF3 import RF3WithConfidence

        def transformer(blocks, heads):
            block = {"no_residual_connection_between_attention_and_transition": True}
            block |= {"n_head": heads, "kq_norm": True}
            return {"n_block": self.depth(blocks), "diffusion_transformer_block": block}

        windows = {"n_queries": 32, "n_keys": 128, "diffusion_transformer": transformer(3, 4)}
        atom_features = ["ref_pos", "ref_charge", "ref_mask", "ref_element", "ref_atom_name_chars"]
        atom_features += ["ref_pos_ground_truth", "has_atom_level_embedding"]
        encoder = {
            "c_tokenpair": 128,
            "c_atom_1d_features": 393,
            "atom_1d_features": atom_features,
            "atom_transformer": windows,
            "use_inv_dist_squared": True,
            "use_atom_level_embedding": True,
        }
        positions = {"relative_position_encoding": {"r_max": 32, "s_max": 2}}
        attention = {"n_head": 4, "d_hidden": 32}
        block = {
            "p_drop": 0.25,
            "triangle_multiplication": {"d_hidden": 128},
            "triangle_attention": attention,
            "attention_pair_bias": {"n_head": 16},
        }
        sampler = {"solver": "af3", "num_timesteps": 50, "min_t": 0, "max_t": 1, "sigma_data": 16}
        sampler |= {"s_min": 4e-4, "s_max": 160, "p": 7, "gamma_0": 0.8, "gamma_min": 1.0}
        sampler |= {"noise_scale": 1.003, "step_scale": 1.5}
        embedder = {
            "features": ["restype", "profile", "deletion_mean"],
            "atom_attention_encoder": encoder | {"c_token": 384},
        }
        return self.with_random_weights(
            RF3WithConfidence,
            **{"c_s": 384, "c_z": 128, "c_atom": 128, "c_atompair": 16, "c_s_inputs": 449},
            feature_initializer=positions | {"input_feature_embedder": embedder},
            recycler={
                "n_pairformer_blocks": self.depth(48, FEW_TRUNK_BLOCKS),
                "pairformer_block": block,
                "template_embedder": {"n_block": 2, "raw_template_dim": 66, "c": 64, "p_drop": 0},
                "msa_module": self.msa_settings(attention),
            },
            diffusion_module={
                **{"sigma_data": 16, "c_token": 768, "f_pred": "edm"},
                "diffusion_conditioning": positions | {"c_s_inputs": 449, "c_t_embed": 256},
                "atom_attention_encoder": encoder
                | {"broadcast_trunk_feats_on_1dim_old": False, "use_chiral_features": True}
                | {"no_grad_on_chiral_center": False},
                "diffusion_transformer": transformer(24, 16),
                "atom_attention_decoder": {"atom_transformer": windows},
            },
            distogram_head={"bins": 65},
            inference_sampler=sampler,
            mini_rollout_sampler=sampler,
            confidence_head={
                **{"c_s": 384, "c_z": 128, "n_pairformer_layers": self.depth(4)},
                **{"n_bins_pae": 64, "n_bins_pde": 64, "n_bins_plddt": 50},
                "n_bins_exp_resolved": 2,
                "pairformer": block,
                "use_af3_style_binning_and_final_layer_norms": True,
            },
        )

    def msa_settings(self, attention):
        multiplication = {"d_pair": 128, "d_hidden": 128, "bias": True}
        rows = {"c_msa_embed": 64}
        return {
            **{"n_block": self.depth(4), "c_m": 64, "p_drop_msa": 0.15, "p_drop_pair": 0.25},
            "msa_subsample_embedder": rows
            | {"num_sequences": 1024, "dim_raw_msa": 34, "c_s_inputs": 449},
            "outer_product": rows | {"c_outer_product": 32, "c_out": 128},
            "msa_pair_weighted_averaging": rows
            | {"n_heads": 8, "c_weighted_average": 32, "c_z": 128}
            | {"separate_gate_for_every_channel": True},
            "msa_transition": {"n": 4, "c": 64},
            "triangle_multiplication_outgoing": multiplication,
            "triangle_multiplication_incoming": multiplication,
            "triangle_attention_starting": attention | {"d_pair": 128},
            "triangle_attention_ending": attention | {"d_pair": 128},
            "pair_transition": {"n": 4, "c": 128},
        }

    def make_features(self, tokens, seed, templates, msa_rows):
        chains = Chains(tokens, seed, max(templates, 1), msa_rows)
        features = chains.features(RESIDUE_TYPES, 128)
        deletions = torch.stack([features["has_deletion"], features["deletion_value"]], -1)
        is_known = chains.template_pair_mask()[0] * (templates > 0)
        return features | {
            "msa": torch.cat([one_hot(chains.msa, RESIDUE_TYPES), deletions], -1),
            "atom_to_token_map": chains.token_of_atom.int(),
            "ref_pos_ground_truth": torch.zeros(chains.atoms, 3),
            "has_atom_level_embedding": torch.ones(chains.atoms, 1),
            "atom_level_embedding": chains.normal(8, chains.atoms, 384),
            "chiral_centers": chains.first_atom[:, None] + torch.tensor([1, 0, 2, 3]),
            "chiral_center_dihedral_angles": 0.6155 * chains.normal(tokens).sign(),
            "distogram_condition": chains.template_distogram(64)[0] * is_known[..., None],
            "has_distogram_condition": is_known.bool(),
            "distogram_condition_noise_scale": torch.full((tokens,), 1e-5),
            "rep_atom_idxs": chains.representative_atom,
            "frame_atom_idxs": chains.frame_atoms,
        }

    def call_model(self, features, passes, steps, samples):
        self.model.inference_sampler.num_timesteps = steps + 1  # it counts the noise levels
        msa = features.pop("msa")  # each pass has a draw of its own
        features["msa_stack"] = torch.stack([msa.roll(i, 0) for i in range(passes)])
        inputs = {name: features.pop(name) for name in ("rep_atom_idxs", "frame_atom_idxs")}
        inputs |= {"f": features, "seq": features["restype"].argmax(-1), "t": torch.zeros(samples)}
        start = features["ref_pos"].new_zeros(samples, *features["ref_pos"].shape)
        output = self.model(inputs, n_cycle=passes, coord_atom_lvl_to_be_noised=start)
        return {"coordinates": output["X_pred_rollout_L"]} | {
            k: output[k] for k in ("plddt", "pae")
        }


MODELS = {
    "boltz2": boltz.build,
    "boltz2_affinity": Boltz2Affinity,
    "boltz1": Boltz1,
    "boltzgen": BoltzGen,
    "protenix": protenix.build,
    "openfold3": openfold3.build,
    "rf3": RF3,
}
