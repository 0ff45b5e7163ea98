"""Lines that are shorter than a block and as long as the limit, for compute-sanitizer."""

from tests.ops.diffusion_block.cases import Case, inputs_of, ours

CASES = Case(5), Case(3, 1, 2, 776, 8, 1, 8, 2304, is_shared=True, absent=("factor_weight",))


def calls(precision, dtype, device):
    for case in CASES if precision in ("f32", "tf32") else ():
        yield f"{case}", [ours({name: t.to(device) for name, t in inputs_of(case).items()})]
