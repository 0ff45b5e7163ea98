"""A package with OpenFold's names and calls, written on the layers' reference.

It makes itself known as it is imported, from small_openfold.jsonl. Those rows were written on one
Python and one torch, so they also show that a digest is the same on all. After an edit here, run
`python -m tests.compat.small_openfold`.
"""

import importlib
import sys
import tempfile
from pathlib import Path

ROWS = Path(__file__).with_suffix(".jsonl")

_PACKAGE = """
from pathlib import Path
from evoformer.compat.models import known

for row in known.load(Path(__file__).with_name("rows.jsonl")):
    if row not in known.table().setdefault(row.name, []):
        known.table()[row.name].append(row)
"""

_PRIMITIVES = """
import torch
from torch import nn

LAST = -1

def softmax(logits, scale=1):
    return torch.softmax(logits * scale, LAST)

class Linear(nn.Linear):
    precision = None

class Attention(nn.Module):
    def __init__(self, c_q, c_hidden, no_heads):
        super().__init__()
        self.c_q, self.c_k, self.c_hidden, self.no_heads = c_q, c_q, c_hidden, no_heads
        for name in "qkvg":
            setattr(self, f"linear_{name}", Linear(c_q, c_hidden * no_heads, bias=name == "g"))
        self.linear_o = Linear(c_hidden * no_heads, c_q)

    def _wrap_up(self, o, q_x):
        return self.linear_o(o.flatten(-2) * self.linear_g(q_x).sigmoid())

    def forward(self, q_x, kv_x, biases=None, use_lma=False, use_flash=False, flash_mask=None):
        pairs = (self.linear_q, q_x), (self.linear_k, kv_x), (self.linear_v, kv_x)
        q, k, v = (linear(x).unflatten(-1, (self.no_heads, -1)) for linear, x in pairs)
        logits = torch.einsum("...qhd,...khd->...hqk", q, k) / self.c_hidden**0.5
        if use_flash:
            biases = [(flash_mask[..., None, None, :] - 1) * 1e9]
        shares = softmax(sum(biases or [], logits)).to(v.dtype)
        return self._wrap_up(torch.einsum("...hqk,...khd->...qhd", shares, v), q_x)
"""

_ATTENTION = """
from torch import nn
from openfold.model.primitives import Attention, Linear

class TriangleAttention(nn.Module):
    def __init__(self, c_in, starting=True):
        super().__init__()
        self.c_in, self.starting, self.inf = c_in, starting, 1e9
        self.layer_norm, self.linear = nn.LayerNorm(c_in), Linear(c_in, 2, bias=False)
        self.mha = Attention(c_in, 8, 2)

    def forward(self, x, mask=None, chunk_size=None, use_deepspeed_evo_attention=False):
        assert not use_deepspeed_evo_attention, "DeepSpeed is not installed"
        mask = x.new_ones(x.shape[:-1]) if mask is None else mask
        if not self.starting:
            x, mask = x.transpose(-3, -2), mask.mT
        y = self.layer_norm(x)
        bias = self.linear(y).movedim(-1, -3).unsqueeze(-4)
        update = self.mha(y, y, [(mask[..., None, None, :] - 1) * self.inf, bias])
        return update if self.starting else update.transpose(-3, -2)
"""

_MULTIPLICATION = """
import torch
from torch import nn
from openfold.model.primitives import Linear

class TriangleMultiplicativeUpdate(nn.Module):
    def __init__(self, c_z, _outgoing=True):
        super().__init__()
        self._outgoing = _outgoing
        self.layer_norm_in, self.layer_norm_out = nn.LayerNorm(c_z), nn.LayerNorm(c_z)
        for name in "a_p", "a_g", "b_p", "b_g", "g", "z":
            setattr(self, f"linear_{name}", Linear(c_z, c_z))
        nn.init.zeros_(self.linear_z.weight)

    def combine(self, a, b):
        sides = "...ikc,...jkc" if self._outgoing else "...kic,...kjc"
        return torch.einsum(sides + "->...ijc", a, b)

    def forward(self, z, mask=None, inplace_safe=False, _add_with_inplace=False, doubled=False):
        y, keep = self.layer_norm_in(z), 1 if mask is None else mask[..., None]
        a = self.linear_a_p(y) * self.linear_a_g(y).sigmoid() * keep
        b = self.linear_b_p(y) * self.linear_b_g(y).sigmoid() * keep
        update = self.linear_z(self.layer_norm_out(self.combine(a, b))) * self.linear_g(y).sigmoid()
        update = update * (1 + doubled)
        return z.add_(update) if inplace_safe and _add_with_inplace else update
"""

_TRANSITION = """
from typing import Optional
from torch import Tensor, nn, unsqueeze
from openfold.model.primitives import Linear

class PairTransition(nn.Module):
    def __init__(self, c_z):
        super().__init__()
        self.layer_norm, self.relu = nn.LayerNorm(c_z), nn.ReLU()
        self.linear_1, self.linear_2 = Linear(c_z, 2 * c_z), Linear(2 * c_z, c_z)

    def forward(self, z, mask: Optional[Tensor] = None, chunk_size: Optional[int] = None):
        update = self.linear_2(self.relu(self.linear_1(self.layer_norm(z))))
        return update if mask is None else update * unsqueeze(mask, -1)
"""

_BLOCK = """
from torch import nn
from openfold.model.pair_transition import PairTransition
from openfold.model.triangular_attention import TriangleAttention
from openfold.model.triangular_multiplicative_update import TriangleMultiplicativeUpdate

class Block(nn.Module):
    def __init__(self, c_z=16):
        super().__init__()
        self.multiply = TriangleMultiplicativeUpdate(c_z, False)
        self.attend, self.transition = TriangleAttention(c_z, False), PairTransition(c_z)

    def forward(self, z, mask=None):
        for layer in self.multiply, self.attend, self.transition:
            z = z + layer(z, mask)
        return z
"""

FILES = {
    "openfold/__init__.py": _PACKAGE,
    "openfold/rows.jsonl": ROWS.read_text().strip(),
    "openfold/model/__init__.py": "",
    "openfold/model/primitives.py": _PRIMITIVES,
    "openfold/model/triangular_attention.py": _ATTENTION,
    "openfold/model/triangular_multiplicative_update.py": _MULTIPLICATION,
    "openfold/model/pair_transition.py": _TRANSITION,
    "openfold/model/block.py": _BLOCK,
}


if __name__ == "__main__":
    from tests.clients import add_version
    from tests.compat.conftest import write

    with tempfile.TemporaryDirectory() as folder:
        sys.path.insert(0, str(write(Path(folder), FILES | {"openfold/__init__.py": ""})))
        rows = []
        faults = add_version.add(
            [importlib.import_module("openfold.model.block").Block()], "", rows
        )
        assert not faults, faults
        add_version.save([row._replace(releases=[]) for row in rows], ROWS)
