"""The real launcher against the stand-in driver: contexts, streams, launches and limits."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from evoformer._ops.attention.abi import AttentionFlag
from evoformer._ops.attention.passes import MAX_TILES
from evoformer._ops.attention.units import units_of
from evoformer._program.abi import Product, Reduction
from evoformer.archs.families import FAMILIES
from evoformer.archs.gpus import GPUS
from evoformer.errors import DriverError, InstallationError
from evoformer.runtime import devices
from evoformer.runtime.abi import Flag, Type
from evoformer.runtime.steps import ABSENT, find_blas
from tests.ops.attention.problems import STREAM, backward_problem, problem, run
from tests.standin.blas import Blas
from tests.standin.driver import (
    A10,
    A100,
    GREEN,
    H100,
    P100,
    SEPARATE,
    T4,
    V100,
    Result,
    context_of,
)


def kernels_launched(machine):
    return [launch.function.name for launch in machine.driver.launches]


def test_a_forward_pass_is_two_launches_on_the_callers_stream(boot):
    machine = boot([A100])
    run(devices.device(0).prepare(problem()))
    assert kernels_launched(machine) == ["evoformer_stage", "evoformer_forward_bf16_d32"]
    assert {launch.stream for launch in machine.driver.launches} == {STREAM}


@pytest.mark.parametrize("dbias_type", [Type.F32, Type.ABSENT])
def test_a_backward_pass_gathers_the_bias_gradient_only_if_wanted(boot, dbias_type):
    machine = boot([A100])
    run(devices.device(0).prepare(backward_problem(dbias_type=dbias_type)), stream=2**47 + 8)
    assert kernels_launched(machine) == [
        "evoformer_stage",
        "evoformer_backward_queries_bf16_d32",
        "evoformer_backward_keys_bf16_d32",
        *(["evoformer_gather_dbias"] if dbias_type else []),
    ]
    assert {launch.stream for launch in machine.driver.launches} == {2**47 + 8}


@pytest.mark.parametrize(("rows", "launches"), [(23, 4), (24, 3)])
def test_hoppers_dkv_kernel_gathers_the_bias_gradient_of_many_rows_itself(boot, rows, launches):
    machine = boot([H100])
    run(devices.device(0).prepare(backward_problem(rows=rows)))
    assert len(kernels_launched(machine)) == launches
    assert kernels_launched(machine)[2] == "evoformer_backward_keys_bf16_d32_tma"


def test_a_prepared_pass_asks_the_driver_for_nothing_but_launches(boot):
    machine = boot([A100])
    prepared = devices.device(0).prepare(problem())
    machine.driver.thread.context = context_of(0)
    machine.driver.calls.clear()
    run(prepared)
    assert machine.driver.calls == ["cuCtxGetCurrent", "cuLaunchKernelEx", "cuLaunchKernelEx"]


@pytest.mark.parametrize(("version", "early"), [(12020, 0), (12030, 3)])
def test_hopper_kernels_start_early_only_where_graphs_can_capture_that(boot, version, early):
    driver = boot([H100], version=version).driver
    run(devices.device(0).prepare(backward_problem(rows=8)))
    assert len(driver.launches) == 4
    assert driver.early_launches == driver.launches[:early]


@pytest.mark.parametrize("gpu", [P100, V100, T4, A10, H100], ids=lambda gpu: gpu.name)
def test_every_unit_is_reached_and_fits_the_smallest_gpu_of_its_family(boot, gpu):
    assert gpu.shared_bytes == GPUS[gpu.capability].shared_kib << 10
    machine = boot([gpu])
    device = devices.device(0)
    for element in (Type.F16, Type.BF16, Type.F32):
        for width in (1, 16, 17, 32, 33, 64, 65, 128):
            for flags in (Flag.ALIGNED, Flag.ALLOW_TF32):
                sizes = {"rows": 8, "width": width, "type": element}
                run(device.prepare(problem(**sizes, flags=flags)))
                run(device.prepare(backward_problem(**sizes, flags=flags | Flag.BACKWARD)))
            alone = sizes | {"rows": 1, "bias_type": element}
            run(device.prepare(problem(**alone)))
            run(device.prepare(backward_problem(**alone, dbias_type=element)))
    units = units_of(FAMILIES[device.selection.module.family])
    built = {kernel for unit in units for kernel in unit.kernels}
    assert set(kernels_launched(machine)) == built


@pytest.mark.parametrize(
    ("gpu", "changes", "unit"),
    [
        (A100, {"width": 8}, "bf16_d16"),
        (A100, {"width": 48, "type": Type.F16}, "f16_d64"),
        (A100, {"type": Type.F32}, "f32_d32"),
        (A100, {"type": Type.F32, "flags": Flag.ALLOW_TF32}, "tf32_d32"),
        (A100, {"flags": Flag.ALLOW_TF32}, "bf16_d32"),
        (H100, {"rows": 8}, "bf16_d32_tma"),
        (H100, {"rows": 8, "flags": 0}, "bf16_d32"),
        (A100, {"rows": 1}, "bf16_d32"),
        (A100, {"rows": 1, "bias_type": Type.BF16}, "bf16_d32_single"),
        (A100, {"flags": AttentionFlag.BIAS_PER_ROW, "bias_type": Type.BF16}, "bf16_d32_single"),
        (H100, {"rows": 1, "bias_type": Type.BF16, "width": 128}, "bf16_d128_single"),
        (T4, {"rows": 1, "bias_type": Type.BF16}, "bf16_d32"),
        (V100, {"type": Type.F32, "flags": Flag.ALLOW_TF32}, "f32_d32"),
    ],
)
def test_the_unit_for_a_problem(boot, gpu, changes, unit):
    boot([gpu])
    assert devices.device(0).prepare(problem(**changes)).units == ("staging", unit)


@pytest.mark.parametrize("own", [0, context_of(0), context_of(1)], ids=["none", "other", "same"])
@pytest.mark.parametrize("failing", [None, "cuModuleLoadDataEx", "cuLaunchKernelEx"])
def test_a_thread_gets_its_own_context_back(boot, own, failing):
    driver = boot([V100, A100]).driver
    driver.thread.context = own
    if failing:
        driver.failures[failing] = Result.OUT_OF_MEMORY
        with pytest.raises(DriverError, match="OUT_OF_MEMORY"):
            run(devices.device(1).prepare(problem()))
    else:
        run(devices.device(1).prepare(problem()))
        assert [launch.function.module.ordinal for launch in driver.launches] == [1, 1]
    assert (driver.thread.context, driver.thread.capture_mode) == (own, 0)


@pytest.mark.parametrize("ordinal", [0, 1], ids=["another GPU's", "its own"])
def test_a_pass_runs_in_its_gpus_green_context_if_that_is_current(boot, ordinal):
    driver = boot([V100, A100]).driver
    green = driver.thread.context = context_of(ordinal, GREEN)
    run(devices.device(1).prepare(backward_problem()))
    assert {launch.context for launch in driver.launches} == {green if ordinal else context_of(1)}
    assert driver.thread.context == green


def test_a_context_that_shares_nothing_with_the_primary_one_is_refused(boot):
    driver = boot([A100]).driver
    driver.thread.context = context_of(0, SEPARATE)
    with pytest.raises(DriverError, match="primary context or a green one"):
        run(devices.device(0).prepare(problem()))
    assert not driver.launches


def test_a_fresh_thread_runs_a_pass_that_another_prepared(boot):
    driver = boot([A100]).driver
    prepared = devices.device(0).prepare(problem())

    def run_and_report_context():
        run(prepared)
        return driver.thread.context

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run_and_report_context).result() == 0
    assert len(driver.launches) == 2


def test_threads_that_overlap_inside_one_pass_keep_their_own_streams_and_errors(boot):
    driver = boot([A100]).driver
    prepared = devices.device(0).prepare(problem())
    meeting = threading.Barrier(2, timeout=60)
    driver.execute = lambda launch, argument: meeting.wait()
    with ThreadPoolExecutor(3) as pool:
        good = [pool.submit(run, prepared, stream) for stream in (1, 2)]
        bad = pool.submit(run, prepared, 3, q=0)
    assert [future.exception() for future in good] == [None, None]
    assert "null" in str(bad.exception())
    assert sorted(launch.stream for launch in driver.launches) == [1, 1, 2, 2]


def test_the_first_call_may_come_during_graph_capture(boot):
    driver = boot([A100]).driver
    driver.capturing = True
    run(devices.device(0).prepare(problem()))
    assert (len(driver.launches), driver.thread.capture_mode) == (2, 0)


@pytest.mark.parametrize(
    ("result", "cure"),
    [
        (Result.LAUNCH_OUT_OF_RESOURCES, "evoformer doctor"),
        (Result.ILLEGAL_ADDRESS, "CUDA_LAUNCH_BLOCKING=1"),
    ],
)
def test_a_failed_launch_raises_and_stops_the_pass(boot, result, cure):
    driver = boot([A100]).driver
    prepared = devices.device(0).prepare(backward_problem())
    driver.failures["cuLaunchKernelEx"] = result
    with pytest.raises(DriverError, match=rf"bf16_d32 on GPU 0 .*A100.*{result.name}.*{cure}"):
        run(prepared)
    assert driver.calls.count("cuLaunchKernelEx") == 1
    driver.failures.clear()
    run(prepared)
    assert len(driver.launches) == 4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"width": 129}, "width is 129, and the limit is 128"),
        ({"keys": 2**24}, "tokens are past the limit"),
        ({"queries": 2**40}, "tokens are past the limit"),
        ({"rows": 2**31}, "split the rows"),
        ({"rows": MAX_TILES + 1, "heads": 1, "tokens": 1}, "split the rows"),
        ({"batch": 2**62, "rows": 2**20}, "split the rows"),
        ({"tokens": 2**20, "rows": 1}, "pair bias is past the limit"),
        *(({axis: 0}, "at least 1") for axis in ("batch", "rows", "heads", "keys", "width")),
        ({"queries": -1}, "at least 1"),
        ({"type": Type.F64}, "types"),
        ({"bias_type": Type.BOOL}, "types"),
        ({"mask_type": 99}, "types"),
        ({"bias_type": Type.ABSENT, "dbias_type": Type.F32}, "types"),
    ],
)
def test_a_problem_past_a_limit_is_refused_before_anything_is_loaded(boot, changes, cause):
    driver = boot([A100]).driver
    with pytest.raises(ValueError, match=cause):
        devices.device(0).prepare(problem(**changes))
    assert not driver.modules


@pytest.mark.parametrize(
    "sizes",
    [
        {"rows": 70_000},
        {"rows": 5120, "heads": 8, "tokens": 4000},
        {"rows": MAX_TILES, "heads": 1, "tokens": 1},
        {"rows": 1, "heads": 1, "tokens": 2**20 - 64},
    ],
    ids=str,
)
def test_a_huge_problem_within_the_limits_gets_a_legal_grid_that_covers_it(boot, sizes):
    driver = boot([A100]).driver
    huge = backward_problem(**sizes)
    prepared = devices.device(0).prepare(huge)
    run(prepared)
    assert prepared.workspace_bytes > 4 * huge.heads * huge.queries * huge.keys
    # A warp takes 16 tokens of at most two rows.
    for launch in driver.launches[1:3]:
        assert launch.blocks * launch.threads >= huge.rows * huge.heads * huge.queries


@pytest.mark.parametrize(
    "name", ["workspace", "q", "k", "v", "mask", "bias", "out", "statistics", "dout", "dk", "dbias"]
)
def test_a_null_tensor_is_refused(boot, name):
    driver = boot([A100]).driver
    with pytest.raises(ValueError, match="null"):
        run(devices.device(0).prepare(backward_problem()), **{name: 0})
    assert not driver.launches


@pytest.mark.parametrize("name", ["workspace", "q", "out", "statistics", "dv"])
def test_a_tensor_less_aligned_than_promised_is_refused(boot, name):
    driver = boot([A100]).driver
    with pytest.raises(ValueError, match="aligned"):
        run(devices.device(0).prepare(backward_problem()), **{name: 2**40 + 2})
    assert not driver.launches


@pytest.mark.parametrize("own", [0, context_of(0), context_of(1, GREEN)])
def test_only_a_thread_with_no_context_is_given_one_for_cublas(boot, own):
    driver = boot([V100, A100]).driver
    driver.thread.context = own
    devices.device(1).attach_thread()
    assert driver.thread.context == (own or context_of(1))


def _product_and_fill():
    product = Product(1, 2, 2, 2, 2, 2, 2, type=Type.F32, result_type=Type.F32)
    fill = Reduction((4,), (0,), (1,), rank=1, result_type=Type.F32)
    steps = [(product, [ABSENT, (0, 0), (0, 16), (1, 0)]), (fill, [ABSENT, ABSENT, (1, 0)])]
    return devices.device(1).link(steps, 2)


def test_a_product_runs_in_its_gpus_context_and_sums_in_float32(boot):
    driver, contexts = boot([V100, A100]).driver, []
    blas = Blas(before=lambda: contexts.append(driver.thread.context))
    both, result = torch.tensor([[1.0, 2], [3, 4], [5, 6], [7, 8]]), torch.zeros(2, 2)
    _product_and_fill().run(STREAM, *blas.find(1), [both.data_ptr(), result.data_ptr()])
    assert (contexts, blas.modes, driver.thread.context) == ([context_of(1)], [16], 0)
    assert torch.equal(result, both[:2] @ both[2:]) and len(driver.launches) == 1


def test_a_product_that_cublas_refuses_raises_and_stops_the_pass(boot):
    driver, blas = boot([V100, A100]).driver, Blas()
    blas.status = 13
    with pytest.raises(DriverError, match=r"product with cuBLAS on GPU 1.*status 13 for 1 product"):
        _product_and_fill().run(STREAM, *blas.find(1), [1 << 32, 2 << 32])
    assert not driver.launches


def test_a_framework_that_links_no_cublas_is_named():
    with pytest.raises(InstallationError, match=r"cuBLAS that libm\.so\.6 links"):
        find_blas("libm.so.6")
