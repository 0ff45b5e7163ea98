"""Seeded calls that cross everything by which a stage's kernel or its threads' shape is chosen."""

import contextlib
import dataclasses
import itertools
import random
from dataclasses import dataclass

from tests.ops.common import BF16, F16, F32, matmul_precision
from tests.ops.pair_layers import cases
from tests.ops.pair_layers.cases import Precision

# On both sides of each number of threads that a norm can give a token.
WIDTHS = (8, 16, 24, 32, 40, 64, 72, 128, 136, 256, 264, 384, 512)
PRECISIONS = (*cases.PRECISIONS, Precision(BF16, BF16), Precision(F16, F32), "tf32")


@dataclass(frozen=True)
class Call:
    layer: str
    channels: int
    precision: Precision | str
    hidden: int
    heads: int
    side: int
    batch: tuple[int, ...]
    layout: str
    mask: str | None
    offset: int
    biases: bool
    residual: bool
    dropout: str | None
    seed: int

    def case(self, device):
        precision = Precision(F32, F32) if self.precision == "tf32" else self.precision
        names = "heads", "batch", "mask", "offset", "biases", "residual", "dropout", "seed"
        options = {name: getattr(self, name) for name in names}
        case = cases.draw(self.layer, self.side, self.channels, self.hidden, precision, **options)
        case = case.to(device)
        x, dout = (cases.arrange(t, self.layout) for t in (case.x, case.dout))
        return case.but(x=x, dout=dout)

    def settings(self):
        return matmul_precision("high") if self.precision == "tf32" else contextlib.nullcontext()


def calls():
    generator = random.Random(0)
    choose = generator.choice
    drawn = []
    for seed, fixed in enumerate(itertools.product(cases.LAYERS, WIDTHS, PRECISIONS)):
        heads = choose([1, 2, 4, 8])
        attends = fixed[0] in cases.ATTENDING
        hidden = heads * choose([8, 16, 24, 32, 64]) if attends else choose(WIDTHS[1:])
        drawn.append(
            Call(
                *fixed,
                hidden,
                heads,
                side=choose([7, 8, 13, 16, 17, 31, 33]),
                batch=choose([(), (), (2,), (1, 3)]),
                layout=choose(["contiguous"] * 3 + list(cases.LAYOUTS)),
                mask=choose([None, "scattered", "padded"]),
                offset=choose([0, 0, 300]),
                biases=choose([False, True]),
                residual=choose([False, True]),
                dropout=choose([None, None, *cases.DROPOUTS]),
                seed=seed,
            )
        )
    # The same again at the widths that have fused kernels.
    for call in [call for call in drawn if call.channels in (64, 128, 256)]:
        factor = choose([1, 2, 4]) if call.layer in cases.TRANSITIONS else 1
        heads = max(call.heads, call.channels // 128)
        drawn.append(dataclasses.replace(call, hidden=factor * call.channels, heads=heads))
    generator.shuffle(drawn)
    return drawn
