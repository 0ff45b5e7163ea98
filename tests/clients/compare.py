"""Holds a layer's route through evoformer to the same layer's plain PyTorch path.

The truth is that path in float32; in float64 a mask of -1e9 would not absorb the logits. Under
bfloat16 autocast the route may be twice as far from the truth as the plain path is.
"""

import collections

import pytest
import torch

from benchmarks.client_layer import randomise
from tests.ops.common import BF16, F32, label, normal

# Relative L2. Both sides round each of a block's few dozen steps at 6e-8; TF32 would give 1e-3.
FLOAT32_LIMIT = 2e-5

each_precision = pytest.mark.parametrize("dtype", [F32, BF16], ids=label)


def compare(site, layer, inputs, options, route, dtype, *, weights=None, passes=(1, 1)):
    """Checks the outputs and, unless `passes` has no backward one, all gradients.

    inputs: the shape of each leading argument. route: the options that turn the op on.
    weights: a mask for each output's gradient. A bool mask lets no gradient through a padded
        row and an additive one does, so the two agree only for a loss that ignores padding.
    passes: how many forward and backward passes of evoformer's the route must make.
    """
    layer = randomise(layer).to(site.device).eval()
    inputs = [normal(shape, seed=seed).to(site.device) for seed, shape in enumerate(inputs)]

    def run(dtype, **route):
        with torch.set_grad_enabled(passes[1] > 0):
            return results_of(layer, inputs, options | route, dtype, weights)

    truth = run(F32)
    plain = None if dtype == F32 else run(dtype)
    assert not site.passes, "the plain path went through evoformer"
    got = run(dtype, **route)
    assert (site.passes["forward"], site.passes["backward"]) == passes, dict(site.passes)
    assert_as_accurate(got, truth, plain)


def assert_as_accurate(got, truth, plain):
    """`plain` is None in float32."""
    assert got.keys() == truth.keys()
    errors = {name: _error(got[name], truth[name]) for name in truth}
    limits = {n: 2 * _error(plain[n], truth[n]) if plain else FLOAT32_LIMIT for n in truth}
    assert all(limit < 0.2 for limit in limits.values()), "the limit would pass a wrong answer"
    wrong = [f"{n}: {errors[n]:.2e} > {limits[n]:.2e}" for n in truth if not errors[n] <= limits[n]]
    assert not wrong, "; ".join(wrong)


def results_of(layer, inputs, options, dtype, weights):
    leaves = [tensor.clone().requires_grad_(torch.is_grad_enabled()) for tensor in inputs]
    with torch.autocast(inputs[0].device.type, BF16, enabled=dtype == BF16):
        outputs = layer(*leaves, **options)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results = {f"output {i}": output.detach() for i, output in enumerate(outputs)}
    if not torch.is_grad_enabled():
        return results

    layer.zero_grad()
    loss = 0
    for i, output in enumerate(outputs):
        upstream = normal(output.shape, seed=100 + i).to(output.device)
        loss += (output * upstream * (weights[i][..., None] if weights else 1)).sum()
    loss.backward()
    results |= {f"input {i}'s gradient": leaf.grad for i, leaf in enumerate(leaves)}
    # By module, since some biases' gradients are zero but for rounding.
    modules = collections.defaultdict(list)
    for name, parameter in layer.named_parameters():
        modules[name.rpartition(".")[0]].append(parameter.grad.flatten())
    return results | {f"{name}'s gradient": torch.cat(parts) for name, parts in modules.items()}


def _error(result, truth):
    assert result.shape == truth.shape
    return float((result.double() - truth).norm() / truth.double().norm())
