"""Seeded sequences of calls, which cross everything by which a kernel or a kept plan is chosen.

Each call of a sequence differs from the one before in one or two things, so that it would find that
one's plan if a key left something out.
"""

import contextlib
import dataclasses
import itertools
import random
from dataclasses import dataclass

import torch

from evoformer._ops.fused.units import CHANNELS as FUSED_CHANNELS
from tests.ops.common import BF16, F16, F32, F64, matmul_precision
from tests.ops.pair_layers import cases
from tests.ops.pair_layers.cases import Precision

# On both sides of each number of threads that a norm can give a token.
WIDTHS = (8, 16, 24, 32, 40, 64, 72, 128, 136, 256, 264, 384, 512)
# The dtype of x, and that of autocast or "tf32".
PRODUCTS = ((F32, None), (F32, BF16), (F32, F16), (BF16, None), (F16, None), (F32, "tf32"))
WEIGHT_DTYPES = (F16, BF16, F32, F64)
USES = ("training", "prediction", "in place")
# The axis of x that a DTensor is split along.
SPLITS = (None, 0, -3) if torch.__version__ >= "2.5" else (None,)
LENGTH = 4


@dataclass(frozen=True)
class Call:
    layer: str
    channels: int
    hidden: int
    heads: int
    products: tuple
    side: int
    batch: tuple[int, ...]
    layout: str
    mask: str | None
    weights: torch.dtype
    deviations: int
    outliers: int
    biases: bool
    residual: bool
    dropout: str | None
    use: str
    split: int | None
    seed: int

    @property
    def is_tf32(self):
        return self.products[1] == "tf32"

    def case(self, device):
        precision = Precision(
            self.products[0], self.weights, None if self.is_tf32 else self.products[1]
        )
        names = "heads", "batch", "mask", "deviations", "outliers", "biases", "dropout", "seed"
        options = {name: getattr(self, name) for name in names}
        if self.channels < 24:  # too few for their errors to be more than luck on such a stream
            options |= {"deviations": 0, "outliers": 0}
        options["residual"] = self.residual or self.use == "in place"
        case = cases.draw(self.layer, self.side, self.channels, self.hidden, precision, **options)
        case = case.to(device)
        x, dout = (cases.arrange(t, self.layout) for t in (case.x, case.dout))
        return case.but(x=x, dout=dout)

    def settings(self):
        return matmul_precision("high") if self.is_tf32 else contextlib.nullcontext()

    def results(self, device):
        case = self.case(device)
        if self.split is not None:
            case = _split_over_one_rank(case, self.split % case.x.dim())
        with self.settings():
            if self.use == "training":
                got = cases.run(case)
            else:
                got = {"out": cases.predict(case, inplace=self.use == "in place")}
        return {n: r.to_local() if hasattr(r, "to_local") else r for n, r in got.items()}


def _split_over_one_rank(case, axis):
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh

    mesh = init_device_mesh(case.x.device.type, (1,))
    changes = {
        name: DTensor.from_local(
            tensor, mesh, [Replicate() if name == "update_mask" else Shard(axis)]
        )
        for name in ("x", "dout", "mask", "update_mask")
        if (tensor := getattr(case, name)) is not None
    }
    return case.but(**changes)


def sequences():
    generator = random.Random(0)
    widths = [(channels, False) for channels in WIDTHS]
    widths += [(channels, True) for channels in FUSED_CHANNELS] * 2
    drawn = []
    for layer, (channels, is_fused) in itertools.product(cases.LAYERS, widths):
        for products in generator.sample(PRODUCTS, 3):
            fixed = {"layer": layer, "channels": channels, "products": products}
            calls = [Call(**_draw(generator, layer, channels, is_fused) | fixed | {"use": USES[0]})]
            while len(calls) < LENGTH:
                other = _draw(generator, layer, channels, is_fused)
                names = ["seed", *generator.sample(sorted(other.keys() - {"heads", "hidden"}), 2)]
                changes = {
                    name: other[name] for name in [*names, generator.choice(["use", "split"])]
                }
                calls.append(dataclasses.replace(calls[-1], **changes))
            drawn.append(calls)
    generator.shuffle(drawn)
    return drawn


def _draw(generator, layer, channels, is_fused):
    choose = generator.choice
    heads = choose([4, 8])
    if is_fused:
        hidden = channels * (choose([1, 2, 4]) if layer in cases.TRANSITIONS else 1)
    else:
        hidden = (
            heads * choose([8, 16, 24, 32, 64]) if layer in cases.ATTENDING else choose(WIDTHS[3:])
        )
    return {
        "layer": choose(cases.LAYERS[cases.LAYERS.index(layer) // 2 * 2 :][:2]),
        "hidden": hidden,
        "heads": heads,
        "products": choose(PRODUCTS),
        "side": choose([15, 16, 17, 23, 31, 33]),
        "batch": choose([(), (), (2,), (1, 3)]),
        "layout": choose(["contiguous"] * 6 + list(cases.LAYOUTS)),
        "mask": choose([None, "scattered", "padded"]),
        "weights": choose(WEIGHT_DTYPES),
        "deviations": choose([0, 3, 10, 30]),
        "outliers": choose([0, 0, 2, 3, 4]),
        "biases": choose([False, True]),
        "residual": choose([False, True]),
        "dropout": choose([None, None, *cases.DROPOUTS]),
        "use": choose(USES),
        "split": choose(SPLITS),
        "seed": generator.randrange(2**31),
    }
