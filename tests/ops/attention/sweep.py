"""The calls of the seeded sweep.

The axes that choose a unit and its flags are crossed in full. Those that only staging or a single
block acts on are drawn for each call, so that each of their values meets each unit.
"""

import contextlib
import itertools
import random
from dataclasses import dataclass

import torch

import evoformer
from tests.ops.attention.cases import Case, arrange, as_mask, run, via_attention, via_triangle
from tests.ops.common import BF16, F16, F32, F64, matmul_precision

SEED = 0

PRECISIONS = {"f16": F16, "bf16": BF16, "f32": F32, "tf32": F32}
# Each compiled width, and the one before it.
WIDTHS = {16: 0, 32: 16, 64: 32, 128: 64}
# How many rows there are, and how they share the bias. One that the batch shares too has its
# gradient summed afterwards, in float32.
SHARINGS = {
    "one row": (1, 1),
    "two rows": (2, 2),
    "several rows": (3, 9),
    "many rows": (24, 27),
    "a bias for each row": (2, 5),
    "across the batch": (1, 5),
}
# That of q counts twice, since it is the usual one and has units of its own.
BIASES = (None, F16, BF16, F32, F64, "as q")
USES = ("frozen bias", "training", "deterministic", "statistics")

MASKS = (None, "bool", "lengths", F16, BF16, F32, F64)
LOGITS = ("small", "large", "high", "low", "long tail")
MISALIGNMENTS = ("odd width", "odd offset", "gaps", "padded")

_EDGES = (1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 191, 192, 193, 257)
# The float64 reference sets the pace.
_MOST_LOGITS, _MOST_ELEMENTS = 40_000, 100_000


@dataclass(frozen=True)
class Call:
    seed: int
    precision: str
    sharing: str
    bias: torch.dtype | None
    use: str
    misalignment: str | None
    mask: object
    logits: str
    batch: int
    rows: int
    heads: int
    queries: int
    keys: int
    width: int

    def case(self):
        """The inputs, on the CPU."""
        source = _Source(self.seed)
        q, k, v, dout = (
            source.normal(self.batch, self.rows, length, self.heads, self.width)
            for length in (self.queries, self.keys, self.keys, self.queries)
        )
        planes = (
            1 if self.sharing == "across the batch" else self.batch,
            self.rows if self.sharing == "a bias for each row" else 1,
        )
        bias = source.normal(*planes, self.heads, self.queries, self.keys) if self.bias else None
        _size_logits(self.logits, source, q, k, v, bias)
        q, k, v, dout = (t.to(PRECISIONS[self.precision]) for t in (q, k, v, dout))
        return Case(q, k, v, bias.to(self.bias) if self.bias else None, self._mask(source), dout)

    def laid_out(self, case):
        """The same case in this call's memory layouts."""
        choose = random.Random(self.seed).choice
        layouts = {
            **{name: choose(("contiguous", "heads first", "packed")) for name in "qkv"},
            "dout": choose(("contiguous", "heads first", "gaps")),
            "bias": choose(("contiguous", "heads last", "heads last", "odd offset")),
            "mask": choose(("contiguous", "gaps")),
        }
        if self.misalignment not in (None, "odd width"):
            layouts[choose("qkv")] = self.misalignment
        return case.but(**{name: arrange(t, layouts[name]) for name, t in case.tensors().items()})

    def run(self, case):
        """The output and gradients by name, and the log-sum-exp and maximum if they are wanted."""
        statistics = []

        def with_statistics(q, k, v, bias, mask, scale):
            q, k, v = (t.transpose(-2, -3) for t in (q, k, v))
            masks = {"kv_lengths" if self.mask == "lengths" else "mask": mask}
            out, *statistics[:] = evoformer.triangle_attention(
                q, k, v, bias, return_aux=True, **masks
            )
            return out.transpose(-2, -3)

        call = via_triangle if self.mask == "lengths" else via_attention
        wanted = ["q", "k", "v"]
        if self.use != "frozen bias":
            wanted += ["bias", "mask"] if self.seed % 3 == 0 else ["bias"]
        with self._settings():
            results = run(case, with_statistics if self.use == "statistics" else call, None, wanted)
        return results, statistics

    @contextlib.contextmanager
    def _settings(self):
        torch.use_deterministic_algorithms(self.use == "deterministic")
        try:
            with matmul_precision("high" if self.precision == "tf32" else "highest"):
                yield
        finally:
            torch.use_deterministic_algorithms(False)

    def _mask(self, source):
        if self.mask is None:
            return None
        shape = self.batch, self.rows, 1, 1
        ends = source.integers(self.keys + 1, *shape, 1)
        # Rows that keep every key or none, among those that keep some.
        kinds = source.integers(8, *shape, 1)
        ends = ends.masked_fill(kinds < 4, self.keys).masked_fill(kinds == 7, 0)
        if self.mask == "lengths":
            return ends.int()
        keep = torch.arange(self.keys) < ends
        if source.choice((False, True)):
            keep = keep.flip(-1) & (source.normal(*shape, self.keys) > -1)
        if self.mask == "bool":
            return keep
        kinds = ["-inf", "-1e4", "-100", "values"]
        # These absorb a logit only while it is small.
        kind = source.choice(
            kinds + ["-1e9", "-1e9", "min"] * (self.logits in ("small", "long tail"))
        )
        if kind == "values":
            return (2 * source.normal(*shape, self.keys)).to(self.mask)
        return as_mask(keep, kind, F32 if self.mask == F64 else self.mask).to(self.mask)


class _Source:
    def __init__(self, seed):
        self._generator = torch.Generator().manual_seed(seed)
        self.choice = random.Random(seed).choice

    def normal(self, *shape):
        return torch.randn(shape, generator=self._generator)

    def integers(self, end, *shape):
        return torch.randint(end, shape, generator=self._generator)


def _size_logits(size, source, q, k, v, bias):
    """Changes the tensors in place. Heads differ, so quick and careful blocks share a launch."""
    batch, rows, keys, heads, width = k.shape
    if size == "small":
        return
    if size == "large":
        q *= 2.0 ** source.integers(6, batch, rows, 1, heads, 1)
        return
    if size == "long tail":
        # One key has nearly all of the weight, and the others all of the output.
        levels = source.integers(12, 1, heads) / 2 - 4 - (11 + source.integers(7, 1, heads))
        levels = levels.repeat(keys, 1)
        levels[0] = source.integers(12, heads) / 2 - 4
        q /= 16
        v += 1
        v[:, :, 0] = 0
    else:
        # Either side of the range of fp16's exponentials, and of bf16's.
        steps = torch.tensor([3.0, 6.0, 9.0, 12.0, 60.0, 80.0, 90.0, 100.0])
        levels = steps[source.integers(len(steps), 1, heads)] * (1 if size == "high" else -1)
    if bias is None:
        q[..., 0], k[..., 0] = width**0.5, levels
    else:
        bias += levels.T[:, None]


def _draw(generator, precision, compiled_width, sharing, bias, use, aligned, **sizes):
    bias = PRECISIONS[precision] if bias == "as q" else bias
    misalignment = None if aligned else generator.choice(MISALIGNMENTS)
    widths = range(WIDTHS[compiled_width] + 1, compiled_width + 1)
    if misalignment == "odd width":
        width = generator.choice(widths[::2])
    else:
        width = generator.choice([compiled_width, *widths[7::8]])
    rows = generator.randint(*SHARINGS[sharing])
    batch = 2 if sharing == "across the batch" else generator.choice((1, 1, 2))
    heads = generator.choice((1, 2, 2, 3, 4, 8))
    while True:
        queries, keys = (
            generator.choice((generator.choice(_EDGES), generator.randint(1, 200))) for _ in "qk"
        )
        planes = batch * rows * heads
        logits, elements = planes * queries * keys, planes * (queries + keys) * width
        if logits <= _MOST_LOGITS and elements <= _MOST_ELEMENTS:
            break
        if generator.random() < 0.1:
            heads = max(heads // 2, 1)
    drawn = {"batch": batch, "rows": rows, "heads": heads, "queries": queries, "keys": keys}
    # Only triangle_attention gives statistics, and it takes no additive mask.
    mask = generator.choice(MASKS[:3] if use == "statistics" else MASKS)
    return Call(
        *(generator.getrandbits(31), precision, sharing, bias, use, misalignment, mask),
        logits=generator.choice(LOGITS),
        **drawn | {"width": width} | sizes,
    )


def calls():
    """In a shuffled order, so that any slice is a fair sample."""
    generator = random.Random(SEED)
    crossed = itertools.product(PRECISIONS, WIDTHS, SHARINGS, BIASES, USES, (True, False))
    drawn = [_draw(generator, *axes) for axes in crossed]
    # Lengths are padded to 64, so many heads of few tokens count as a large problem.
    for precision, width in itertools.product(PRECISIONS, WIDTHS):
        few = {"batch": 1, "queries": 2, "keys": 3, "width": WIDTHS[width] + 8}
        for bias, use, rows, heads in [
            ("as q", "deterministic", 25, 136),  # one copy of the gradient
            (F64, "deterministic", 25, 136),
            (F32, "training", 5, 776),  # a bias that overflows L2
        ]:
            axes = precision, width, "many rows", bias, use, True
            drawn.append(_draw(generator, *axes, rows=rows, heads=heads, **few))
    generator.shuffle(drawn)
    return drawn
