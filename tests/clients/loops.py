"""Holds our sampling loops to the models' own, around a made-up denoiser."""

import inspect
import itertools
import sys
from unittest import mock

import numpy as np
import torch
from torch import nn

from evoformer.compat.models import boltz, openfold3, protenix
from evoformer.compat.replay import prediction

LOOPS = {model.ADAPTER.loop.name: model.ADAPTER.loop for model in (boltz, openfold3, protenix)}
ATOMS, STEPS = 40, 9
SCHEDULE = torch.cat([torch.logspace(2, -1, STEPS), torch.zeros(1)])


class Denoiser(nn.Module):
    """It notes the other arguments, which both loops must give alike."""

    def __init__(self, *changing):
        super().__init__()
        self.target = nn.Parameter(10 * torch.randn(ATOMS, 3), requires_grad=False)
        self._changing, self.others = changing, set()

    def forward(self, **named):
        x, level = map(named.pop, self._changing)
        named.pop("multiplicity", None)  # we batch the samples in our own way
        self.others.add(frozenset((name, id(value)) for name, value in named.items()))
        return self.target + 0.3 * x.sin() + 0.1 * level[..., None, None].tanh()


def _boltz(own):
    owner = own.__globals__["AtomDiffusion"]
    feats = {"contact_pair_index": torch.zeros(1, 2, 0, dtype=torch.long)}
    feats |= dict.fromkeys(("contact_union_index", "contact_negation_mask"), torch.zeros(1, 0))
    feats |= {"contact_thresholds": torch.zeros(1, 0), "template_mask_cb": torch.ones(1, 2, 5)}
    feats |= {"template_force": torch.zeros(1, 2, dtype=torch.bool)}
    mask = (torch.arange(ATOMS) < ATOMS - 3).float()[None]
    for is_on, (samples, most) in itertools.product((True, False), [(1, 5), (3, 2), (4, None)]):
        denoiser = Denoiser("r_noisy", "times")
        with mock.patch.dict(own.__globals__, DiffusionModule=mock.Mock(return_value=denoiser)):
            sampler = owner({"token_s": 8}, alignment_reverse_diff=is_on).eval()
        steering = dict.fromkeys(("fk_steering", "physical_guidance_update"), False)
        steering |= {"contact_guidance_update": is_on, "num_gd_steps": 4}
        yield denoiser, (sampler, mask, STEPS, samples, most, steering), {"feats": feats}


def _openfold3(own):
    denoiser, mask = (
        Denoiser("xl_noisy", "t"),
        (torch.arange(ATOMS) < ATOMS - 3).float()[None, None],
    )
    sampler = own.__globals__["SampleDiffusion"](0.8, 1.0, 1.003, 1.5, denoiser)
    others = {name: object() for name in inspect.signature(own).parameters if name != "self"}
    others |= {"batch": {"token_mask": object()}, "atom_mask": mask, "noise_schedule": SCHEDULE}
    for first in 0, 4:
        yield (
            denoiser,
            (sampler,),
            others | {"xl": torch.randn(1, 3, ATOMS, 3), "start_step": first},
        )


def _protenix(own):
    denoiser, taken = Denoiser("x_noisy", "t_hat_noise_level"), inspect.signature(own).parameters
    others = {name: object() for name in taken if taken[name].default is inspect.Parameter.empty}
    others |= {"denoise_net": denoiser, "noise_schedule": SCHEDULE, "attn_chunk_size": 7}
    others["input_feature_dict"] = {"atom_to_token_idx": torch.zeros(ATOMS)}
    for batch, chunk in itertools.product([(), (2,)], [None, 2]):
        options = {"s_inputs": torch.zeros(*batch, 5, 4), "diffusion_chunk_size": chunk}
        yield denoiser, (), others | options | {"N_sample": 3}


CALLS = {"sample": _boltz, "_sample_rollout": _openfold3, "sample_diffusion": _protenix}


def own_functions():
    """Of the model that has been imported."""
    for loop in LOOPS.values():
        holder = loop.module in sys.modules and loop.holder(sys.modules[loop.module])
        if own := holder and vars(holder).get(loop.name):
            yield own


def faults(own):
    def outcome(run, positional, named):
        torch.manual_seed(0), np.random.seed(0)
        result = run(*positional, **named)
        return (
            result if isinstance(result, dict) else {"x": result},
            torch.rand(3),
            np.random.rand(),
        )

    def ours(*positional, **named):
        with mock.patch.object(prediction, "DEVICES", {"cpu"}), prediction.predicting():
            return LOOPS[own.__name__].run(own, *positional, **named)

    with torch.no_grad():
        try:
            for denoiser, *call in CALLS[own.__name__](own):
                denoiser.others.clear()
                expected, found = outcome(own, *call), outcome(ours, *call)
                torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
                assert len(denoiser.others) == 1, "it gives the denoiser other arguments"
        except Exception as error:
            yield f"ours does not stand in for it ({error!r})"
