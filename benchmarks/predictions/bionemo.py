"""NVIDIA's own bfloat16 versions of the models, in its BioNeMo inference runtime 0.2.2.

Each takes the weights and the input of the model that it follows, in the forms that it reads.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import one_hot

from benchmarks.predictions import boltz, openfold3
from benchmarks.predictions.chains import RESIDUE_TYPES, Chains, Features, padded
from benchmarks.predictions.predictor import Method, Predictor


class Boltz2(boltz.Boltz2):
    uses_autocast = False

    def make_model(self) -> nn.Module:
        weights = super().make_model().cpu().state_dict()
        from bionemo_ir.models.boltz2 import modeling

        settings = modeling.Boltz2.get_pretrained_config()
        settings.trunk.use_templates_v2 = True  # or it ignores templates, and says nothing
        return _optimised(self, modeling.Boltz2, weights, config=settings)

    def adapted(self, features: Features, chains: Chains) -> Features:
        return features | {
            "frames_idx": features["frames_idx"][None],  # by conformer
            "has_templates": features["template_mask"].any(),
        }

    def call_model(self, features: Features, passes: int, steps: int, samples: int) -> Features:
        output = self.model(
            features,
            recycling_steps=passes - 1,
            num_sampling_steps=steps,
            diffusion_samples=samples,
            max_parallel_samples=self.max_parallel_samples,
        )
        return boltz.results_of(output) | {"coordinates": output["coords"]}

    def parts(self) -> dict[str, list[Method]]:
        return {
            "trunk": [(self.model.trunk, "forward")],
            "diffusion": [(self.model.diffusion_sampler, "forward")],
        }


class OpenFold3(openfold3.OpenFold3):
    def make_model(self) -> nn.Module:
        original = super().make_model()
        weights, stack = original.cpu().state_dict(), "diffusion_module.diffusion_transformer"
        # The model's blocks share this norm, and here each has its own.
        for block in range(len(original.get_submodule(stack).blocks)):
            name = f"{stack}.blocks.{block}.attention_pair_bias.layer_norm_z.weight"
            weights[name] = weights[f"{stack}.layer_norm_z.weight"]
        from bionemo_ir.models.openfold3 import modeling

        return _optimised(self, modeling.OpenFold3, weights)

    def features_of(self, chains: Chains) -> Features:
        features = super().features_of(chains)
        del features["template_pseudo_beta_coords"], features["template_frame_atom_coords"]
        # Its pipeline computes the pair features, and pads only where there is a template.
        slots = openfold3.TEMPLATE_SLOTS if len(chains.template_mask) else 1
        slots = max(slots, len(chains.template_mask))
        for name in "restype", "pseudo_beta_mask", "backbone_frame_mask":
            features[f"template_{name}"] = features[f"template_{name}"][:slots]
        same_chain = (chains.chain[:, None] == chains.chain)[..., None]
        features["template_distogram"] = padded(chains.template_distogram(39) * same_chain, slots)
        features["template_unit_vector"] = padded(chains.template_directions() * same_chain, slots)
        for name in "msa", "template_restype":
            features[name] = one_hot(features[name].long(), RESIDUE_TYPES)
        one_hots = "msa", "template_restype", "restype", "ref_element", "ref_atom_name_chars"
        return features | {name: features[name].int() for name in one_hots}

    def call_model(self, features: Features, passes: int, steps: int, samples: int) -> Features:
        output = self.model(
            features,
            recycling_steps=passes - 1,
            num_sampling_steps=steps,
            diffusion_samples=samples,
        )
        return {"coordinates": output["atom_positions_predicted"][0]}

    def parts(self) -> dict[str, list[Method]]:
        return {
            "trunk": [(self.model, "feature_extraction")],
            "diffusion": [(self.model.diffusion_sampler, "forward")],
        }


def _optimised(
    predictor: Predictor, model_class: Any, weights: dict[str, Tensor], **named: Any
) -> nn.Module:
    model = model_class(include_load_weights=False, **named)
    model.load_weights(weights)
    return model.to(predictor.device).eval().optimize()
