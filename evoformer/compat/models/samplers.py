"""The models' sampling loops, with each step as one replayed call.

Their own launch 60 to 250 small kernels a step from Python, which takes longer than our denoiser.
Ours draw the same random numbers in the same order. Any steering keeps the model's loop.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from evoformer._torch import routing
from evoformer.compat.models import alignment, functions, reach
from evoformer.compat.replay import prediction, roles, sampler
from evoformer.compat.replay.loop import Steps

Names = dict[str, Any]


@dataclass(frozen=True)
class Loop:
    module: str  # where its callers find it
    owner: str | None  # its class, if it is a method
    name: str
    # Takes the globals of the model's function and its arguments. Gives None to leave a call to it.
    ours: Callable[[Names, Names], Any]

    def holder(self, module: ModuleType) -> Any:
        return vars(module).get(self.owner) if self.owner else module

    def run(self, own: FunctionType, *positional: Any, **named: Any) -> Any:
        bound = inspect.signature(own).bind(*positional, **named)
        bound.apply_defaults()
        with sampler.suspended():
            return self.ours(inspect.unwrap(own).__globals__, dict(bound.arguments))


def replace_in(module: ModuleType, loop: Loop) -> None:
    holder = loop.holder(module)
    own = holder and vars(holder).get(loop.name)
    if not isinstance(own, FunctionType) or own in reach.wrappers:
        return

    @functools.wraps(own)
    def sample(*positional: Any, **named: Any) -> Any:
        is_sampling = not routing.is_compiling() and roles.thread.after_sampling is not None
        is_served = is_sampling and not torch.is_grad_enabled() and functions.is_known(own)
        result = loop.run(own, *positional, **named) if is_served else None
        return own(*positional, **named) if result is None else result

    reach.wrappers[sample] = object, own
    setattr(holder, loop.name, sample)


def _is_ours(x: Tensor) -> bool:
    return x.device.type in prediction.DEVICES and x.dtype == torch.float32


def _levels(schedule: Tensor, gamma: float, least: float, noise: float, step: float) -> Tensor:
    """For each step: its noise level, the deviation of the noise that it adds, and how much of
    the way to the denoised coordinates it goes."""
    before, after = schedule[:-1], schedule[1:]
    level = torch.where(after > least, before * (gamma + 1), before)
    deviation = noise * (level**2 - before**2).sqrt()
    return torch.stack([level, deviation, step * (level - after) / level], 1)


def _noised(x: Tensor, levels: Tensor) -> Tensor:
    return torch.addcmul(x, levels[1], torch.randn_like(x))


def _advanced(noisy: Tensor, denoised: Tensor, levels: Tensor) -> Tensor:
    return torch.lerp(noisy, denoised.to(noisy.dtype), levels[2])


@functools.cache
def _rotation_forms() -> Tensor:
    """Quadratic forms in a quaternion: nine entries of its rotation, and then their divisor."""
    forms = torch.zeros(10, 4, 4, dtype=torch.float32, device="cpu")
    forms[9].fill_diagonal_(1)
    for i, j, k in (0, 1, 2), (1, 2, 0), (2, 0, 1):
        forms[4 * i].fill_diagonal_(-1)
        forms[4 * i, 0, 0] = forms[4 * i, 1 + i, 1 + i] = 1
        forms[3 * j + k, 1 + j, 1 + k] = forms[3 * k + j, 1 + j, 1 + k] = 2
        forms[3 * j + k, 0, 1 + i], forms[3 * k + j, 0, 1 + i] = -2, 2
    return forms


def _rotations(quaternions: Tensor, forms: Tensor) -> Tensor:
    """In four kernels, and with no matrix product, which TF32 would round."""
    squares = quaternions[:, None, :, None] * quaternions[:, None, None, :]
    values = (squares * forms).sum((2, 3))
    return (values[:, :9] / values[:, 9:]).view(-1, 3, 3)


def openfold3(home: Names, given: Names) -> Tensor | None:
    own, x, schedule, first = map(given.pop, ("self", "xl", "noise_schedule", "start_step"))
    if not (_is_ours(x) and schedule.device == x.device and schedule.dtype == x.dtype):
        return None

    def step(x: Tensor, levels: Tensor) -> tuple[Tensor]:
        x = home["centre_random_augmentation"](xl=x, atom_mask=given["atom_mask"])
        noisy = _noised(x, levels)
        mask = given["batch"]["token_mask"]
        denoised = own.diffusion_module(xl_noisy=noisy, token_mask=mask, t=levels[0], **given)
        return (_advanced(noisy, denoised, levels),)

    table = _levels(schedule, own.gamma_0, own.gamma_min, own.noise_scale, own.step_scale)
    return Steps(own.diffusion_module, step).take(x, zip(table[first:]))[0]


def protenix(home: Names, given: Names) -> Tensor | None:
    denoiser, schedule, count = map(given.pop, ("denoise_net", "noise_schedule", "N_sample"))
    guidance, single = given.pop("guidance_configs", None), given["s_inputs"]
    if guidance is not None and home["parse_tfg_config"](guidance).enable:
        return None
    if not (_is_ours(single) and _is_ours(schedule) and isinstance(denoiser, nn.Module)):
        return None
    settings = "gamma0", "gamma_min", "noise_scale_lambda", "step_scale_eta"
    table, chunk = _levels(schedule, *map(given.pop, settings)), given.pop("diffusion_chunk_size")
    given["chunk_size"] = given.pop("attn_chunk_size")
    helpers = home["centre_random_augmentation"].__globals__

    def step(x: Tensor, levels: Tensor, rotations: Tensor) -> tuple[Tensor]:
        x = (rotations.unsqueeze(-3) * (x - x.mean(-2, keepdim=True)).unsqueeze(-2)).sum(-1)
        noisy = _noised(x + x.new_empty(*x.shape[:-2], 1, 3).normal_(), levels)
        level = levels[0].expand(x.shape[:-2])
        return (
            _advanced(noisy, denoiser(x_noisy=noisy, t_hat_noise_level=level, **given), levels),
        )

    def inputs(*shape: int) -> Iterable[tuple[Tensor, Tensor]]:
        """SciPy draws the rotations."""
        for levels in table:
            drawn = helpers["uniform_random_rotation"](math.prod(shape))
            yield levels, drawn.float().view(*shape, 3, 3).to(single.device, non_blocking=True)

    atoms = given["input_feature_dict"]["atom_to_token_idx"].shape[-1]
    steps, parts = Steps(denoiser, step), []
    for first in range(0, count, chunk or count):
        shape = *single.shape[:-2], min(chunk or count, count - first)
        x = schedule[0] * torch.randn(*shape, atoms, 3, device=single.device, dtype=single.dtype)
        parts.append(steps.take(x, inputs(*shape))[0])
    return torch.cat(parts, -3)


def boltz(home: Names, given: Names) -> Names | None:
    own, mask, samples = given["self"], given["atom_mask"], given["multiplicity"]
    others = given["network_condition_kwargs"]
    if _is_steered(given["steering_args"], others["feats"]) or len(mask) != 1:
        return None
    if own.device.type not in prediction.DEVICES or torch.get_default_dtype() != torch.float32:
        return None
    most = given["max_parallel_samples"] or samples
    # Its own batches can be larger than it was asked for, or single samples.
    size = max(most, -(-samples // (samples % most + 1)))
    weights = mask.float().expand(samples, -1)
    forms = _rotation_forms().to(own.device, non_blocking=True)

    def step(x: Tensor, levels: Tensor) -> tuple[Tensor, ...]:
        rotations = _rotations(torch.randn(samples, 4, device=x.device), forms)
        shifts = torch.randn(samples, 1, 3, device=x.device)
        noisy = _noised(torch.bmm(x - x.mean(-2, keepdim=True), rotations) + shifts, levels)
        parts = [
            own.preconditioned_network_forward(
                part, levels[0].expand(len(part)), {"multiplicity": len(part), **others}
            )
            for part in noisy.split(size)
        ]
        denoised = (torch.cat(parts) if len(parts) > 1 else parts[0]).to(x.dtype)
        moved = noisy
        if own.alignment_reverse_diff:
            moved = alignment.aligned(noisy, denoised, weights, weights)
        return _advanced(moved, denoised, levels), noisy, denoised

    schedule = own.sample_schedule(given["num_sampling_steps"])
    table = _levels(schedule.double(), own.gamma_0, own.gamma_min, own.noise_scale, own.step_scale)
    x = schedule[0] * torch.randn(samples, mask.shape[1], 3, device=own.device)
    x, *last = Steps(own.score_model, step).take(x, zip(table.float()))
    if own.alignment_reverse_diff:  # it warns of a structure that is too flat, and stops at NaNs
        inspect.unwrap(home[alignment.NAME])(*(t.cpu() for t in (*last, weights, weights)))
    return {"sample_atom_coords": x, "diff_token_repr": None}


def _is_steered(steering: Names | None, feats: Names) -> bool:
    """Guidance by contacts is the default, and does nothing with no contact or forced template."""
    if steering is None or steering["fk_steering"] or steering["physical_guidance_update"]:
        return True
    if not steering["contact_guidance_update"]:
        return False
    is_forced = "template_force" in feats and bool(feats["template_force"].any())
    return is_forced or feats["contact_pair_index"].shape[-1] > 0
