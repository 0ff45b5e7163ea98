"""The layers on DTensors give what they give in one process. Each _check runs on every rank."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("torch", minversion="2.5")

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from tests.distributed.conftest import Ranks
from tests.ops.pair_layers.cases import LAYERS, MIXED, draw, predict, run
from tests.ops.pair_layers.reference import assert_right, in_float64
from tests.standin.emulation import emulated

pytestmark = pytest.mark.slow

BATCH, ROWS, COLUMNS = Shard(0), Shard(1), Shard(2)


@pytest.fixture(scope="module", params=[2, 3, 4])
def some_ranks(request, ranks, tmp_path_factory):
    if request.param == 2:
        yield ranks
    else:
        yield (more := Ranks(tmp_path_factory, request.param))
        more.stop()


@functools.cache
def mesh(device, *shape):
    return init_device_mesh(device, shape or (dist.get_world_size(),))


def distributed(case, placements, shape=(), plain_weights=False):
    on = mesh(case.x.device.type, *shape)

    def place(tensor, placements):
        # From each rank's own copy, so that nothing is sent.
        whole = DTensor.from_local(tensor, on, [Replicate()] * on.ndim)
        return whole.redistribute(on, placements).detach()

    everywhere = [Replicate()] * on.ndim
    changes = {name: place(getattr(case, name), placements) for name in ("x", "dout")}
    if case.mask is not None:
        changes["mask"] = place(case.mask, placements)
    if case.update_mask is not None:
        changes["update_mask"] = place(case.update_mask, everywhere)
    if not plain_weights:
        changes["weights"] = {n: place(weight, everywhere) for n, weight in case.weights.items()}
    return case.but(**changes)


def gathered(results, placements):
    """A weight's gradient is taken as this rank has it, so it must be summed already."""
    assert results["out"].placements == results["dx"].placements == tuple(placements)
    streams = {name: results[name].full_tensor() for name in ("out", "dx")}
    return {n: r.to_local() if isinstance(r, DTensor) else r for n, r in results.items()} | streams


def _check_results(placements, shape=()):
    # Sides that split evenly, unevenly, and with ranks left empty.
    for index, side in enumerate([12, 19, 5, 1]):
        for layer in LAYERS:
            options = {"residual": index % 2, "dropout": [None, "rows", "whole rows", None][index]}
            case = in_float64(draw(layer, side, 8, 16, batch=(2,), **options))
            sharded = distributed(case, placements, shape, plain_weights=index == 1)
            torch.testing.assert_close(gathered(run(sharded), placements), run(case))
            assert predict(sharded, inplace=True) is sharded.x
            case = in_float64(draw(layer, side, 8, 16, batch=(2,), **options))
            torch.testing.assert_close(sharded.x.full_tensor(), predict(case, residual=True))


@pytest.mark.parametrize("placement", [ROWS, BATCH], ids=["rows", "batch"])
def test_outputs_and_gradients(some_ranks, placement):
    some_ranks.run(_check_results, [placement])
    if some_ranks.count == 4 and placement is ROWS:
        some_ranks.run(_check_results, [BATCH, ROWS], (2, 2))


def _check_memory(folder):
    """Forward and backward, a rank holds as many shards as the docs give, whatever the ranks."""
    from tests.ops.pair_layers.test_memory import events_of, on_an_idle_gpu

    def hold(*buffers, **_):
        # The profiler would miss a buffer that gloo's own thread happened to free.
        return SimpleNamespace(wait=lambda: buffers)

    (folder := folder / str(dist.get_rank())).mkdir()
    limits = {"outgoing": 12, "incoming": 12, "starting": 13.5, "ending": 15.5, "swiglu": 6.5}
    collectives = dict.fromkeys(("all_to_all_single", "all_gather", "all_reduce"), hold)
    with on_an_idle_gpu(folder), mock.patch.multiple(dist, **collectives):
        for layer, limit in limits.items():
            case = distributed(draw(layer, 192, 32, 32, heads=1, batch=(1,), residual=True), [ROWS])
            changes = [event.nbytes() for event in events_of(functools.partial(run, case))]
            peak = torch.tensor(changes).cumsum(0).max().item() / case.x.to_local().nbytes
            assert 2 < peak < limit, f"{layer} held {peak:.2f} shards"


def test_each_ranks_memory_is_its_share(some_ranks, tmp_path):
    some_ranks.run(_check_memory, tmp_path)


def _check_kernels(device):
    with emulated("sm80") if device == "cpu" else contextlib.nullcontext():
        for layer in LAYERS[:-1]:
            case = draw(layer, 9 if device == "cpu" else 77, precision=MIXED, batch=(1,))
            got = run(distributed(case.to(device), [ROWS]))
            local = {name: got[name].to_local().cpu() for name in ("out", "dx")}
            for name, part in local.items():
                # On the CPU, since gloo cannot gather every way on a GPU.
                whole = {"shape": got[name].shape, "stride": case.x.stride()}
                got[name] = DTensor.from_local(part, mesh("cpu"), [ROWS], **whole)
            assert_right({n: r.cpu() for n, r in gathered(got, [ROWS]).items()}, case)


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.emulated), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_two_ranks_on_the_kernels(ranks, device):
    ranks.run(_check_kernels, device)


def _check_refusals():
    case = draw("outgoing", 6, batch=(2,))
    sharded, on = distributed(case, [ROWS]), mesh("cpu")
    weight = distribute_tensor(case.weights["g_out_weight"], on, [BATCH])
    faults = {
        "x, of shape": distributed(case, [COLUMNS]),
        r"\(Partial": sharded.but(x=DTensor.from_local(case.x, on, [Partial()])),
        "mask is placed": sharded.but(mask=distributed(case, [COLUMNS]).mask),
        "mask is a plain tensor": sharded.but(mask=case.mask),
        "x is a plain tensor": sharded.but(x=case.x),
        "Replicate every weight": sharded.with_weights(g_out_weight=weight),
        "p_in_bias has shape": sharded.with_weights(p_in_bias=torch.zeros(3)),
    }
    for words, faulty in faults.items():
        with CommDebugMode() as traffic, pytest.raises((TypeError, ValueError), match=words):
            predict(faulty)
        assert traffic.get_total_counts() == 0


def test_a_wrong_placement_is_refused_on_every_rank_before_anything_is_sent(ranks):
    ranks.run(_check_refusals)
