"""Each type of x, for compute-sanitizer."""

from tests.ops.atom_sums.cases import inputs_of, ours


def calls(precision, dtype, device):
    inputs = inputs_of(device=device)
    yield "37 atoms", [ours(inputs | {"x": inputs["x"].to(dtype)})]
