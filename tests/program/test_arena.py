"""Buffers that are live together never share memory, and a program is cut only to spare some."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from evoformer._program.program import Program
from evoformer._program.recorder import Gpu, Recorder
from evoformer.archs.families import FAMILIES
from evoformer.runtime.abi import Type

MIB = 1 << 20


def recorder():
    return Recorder(Gpu(FAMILIES["sm80"], True, lambda problem: 0), False, False)


def peak(program):
    held, most = {}, 0
    for part in program.parts:
        held |= {a.slot: a.shape[0] * a.type.bytes for a in part.allocations}
        most = max(most, sum(held.values()))
        for slot in part.frees:
            del held[slot]
    return most


@given(st.lists(st.integers(1, 9 * MIB), min_size=1, max_size=8), st.data())
def test_no_step_finds_its_memory_taken_or_freed(sizes, data):
    r, indices = recorder(), st.integers(0, len(sizes) - 1)
    buffers = [r.empty(Type.F16, size) for size in sizes]
    uses = data.draw(st.lists(indices, min_size=1, max_size=16))
    for index in uses:
        r.fill(buffers[index], 1)
    results = data.draw(st.sets(st.sampled_from(uses)))
    program = Program(r, [], [buffers[index] for index in results])

    now, held = itertools.count(), {}
    for part in program.parts:
        held |= {a.slot: a.shape[0] * a.type.bytes for a in part.allocations}
        for _, step in zip(part.steps, now, strict=False):
            spans = []
            for index in set(uses[: step + 1]) & (set(uses[step:]) | results):
                slot, start = program.place(buffers[index])
                assert start % 256 == 0 and start + 2 * sizes[index] <= held[slot]
                spans.append((slot, start, start + 2 * sizes[index]))
            assert all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(sorted(spans)))
        held = {slot: size for slot, size in held.items() if slot not in part.frees}
    assert held.keys() == set(program.results)


def chain(size, overwrites=False):
    """Each buffer follows from the last, as the multiplication's edges, product and result do."""
    r = recorder()
    x = r.empty(Type.F32, size)
    edges = r.fill(r.empty(Type.F32, 2 * size), 1)
    if overwrites:
        r.fill(x, 0)
    return Program(r, [x], [r.clone(r.clone(edges[:size]))])


def test_a_small_program_is_one_call_and_one_allocation_beside_its_result():
    (part,) = chain(1000).parts
    assert len(part.allocations) == 2


def test_a_large_one_frees_what_is_dead_before_it_allocates_its_result():
    program = chain(4 * MIB)
    assert (len(program.parts), peak(program)) == (2, 3 * 16 * MIB)


def test_but_not_once_it_has_overwritten_an_input():
    assert len(chain(4 * MIB, overwrites=True).parts) == 1


def test_a_result_never_shares_memory_with_an_input_or_another():
    r = recorder()
    x, both = r.empty(Type.F32, 8), r.fill(r.empty(Type.F32, 16), 0)
    program = Program(r, [x], [x[:], both, both, both[:8], None, x])
    assert program.results[4:] == [None, 0] and len({0, *program.results[:4]}) == 5
