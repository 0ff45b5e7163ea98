"""What the models do between atoms and tokens, with no matrix of both and no atomics.

All the indices and weights here are the same on every step, so a replay finds them once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evoformer._ops.atom_sums import OP, WIDTH
from evoformer._ops.layer_norm import OP as LAYER_NORM
from evoformer._torch import dispatch
from evoformer.compat.models import fast, fused, settings
from evoformer.compat.models.diffusion import WINDOW
from evoformer.compat.models.replacement import PastLimits
from evoformer.compat.replay.recorder import as_one_step

NAME = 4, 64  # the shape of an atom's name, as a feature


class Tokens(NamedTuple):
    """Values are [..., atoms or tokens, channels], and results are float32."""

    owners: Tensor  # [..., atoms]: each one's token. It broadcasts to the values' leading axes
    shares: Tensor  # the same shape: 1, or 0 for padding
    length: int  # in tokens

    def sums(self, values: Tensor, is_rectified: bool = False) -> Tensor:
        *leading, _, channels = values.shape
        tokens, shares = self._of_each_atom(leading)
        tokens, rows = tokens.sort(stable=True)
        count = values.shape[:-2].numel() * self.length
        starts = torch.searchsorted(tokens, _range(count + 1, tokens), out_int32=True)
        sums = _add(values.flatten(0, -2), rows.int(), shares[rows], starts, None, is_rectified)
        return sums.view(*leading, self.length, channels)

    def pooled(self, linear: Any, values: Tensor, eps: float, is_fast: bool = False) -> Tensor:
        """The means of relu(linear(values))."""
        totals = self.sums(self.shares.new_ones((*self.shares.shape, WIDTH)))[..., 0]
        means = self._replace(shares=self.shares / (totals.gather(-1, self.owners) + eps))

        def pool(linear: Any, values: Tensor) -> Tensor:
            return means.sums(linear(values), is_rectified=True)

        result: Tensor = fast.lowered(pool, linear, values) if is_fast else pool(linear, values)
        return result

    def added_to(self, of_atoms: Tensor, of_tokens: Tensor) -> Tensor:
        of_atoms = of_atoms.float().expand(*of_tokens.shape[:-2], -1, -1)
        rows, shares = self._of_each_atom(of_tokens.shape[:-2])
        starts, addend = _range(len(rows) + 1, rows), of_atoms.flatten(0, -2)
        return _add(of_tokens.flatten(0, -2), rows, shares, starts, addend).view(of_atoms.shape)

    def _of_each_atom(self, leading: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Its token, among those of all the samples, and its share."""
        firsts = _range(torch.Size(leading).numel(), self.owners) * self.length
        tokens = firsts.view(*leading, 1) + self.owners.int()
        return tokens.flatten(), self.shares.float().expand(tokens.shape).flatten()


@as_one_step
def _add(
    x: Tensor,
    rows: Tensor,
    weights: Tensor,
    starts: Tensor,
    addend: Tensor | None,
    is_rectified: bool = False,
) -> Tensor:
    sums: Tensor = dispatch.call(OP, (x, rows, weights, starts, addend), (is_rectified,))
    return sums


def _range(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device, dtype=torch.int32)


def moves(norm: Any, linear: Any, q: Tensor) -> Tensor:
    """A decoder's last step. torch's own norm is slow on lines as short as an atom's."""
    result: Tensor = linear(fused.layer_norm(norm, q))
    return result


def check_decoder(norm: Any) -> None:
    settings.expect_taken(fused.Fused(LAYER_NORM, fused.parameters([norm]), norm.eps), norm)


def check_encoder(channels: int) -> None:
    if channels % WIDTH:
        raise PastLimits(f"its tokens' {channels} channels are not a multiple of {WIDTH}", False)


def centred_windows(x: Tensor, keys: int) -> tuple[Tensor, Tensor]:
    """The keys of each window of x's atoms, and which of them are past either end."""
    count = x.shape[-2]
    places = _range(count, x)[::WINDOW, None] + _range(keys, x) - (keys - WINDOW) // 2
    return places, (places < 0) | (places >= count)


def example_owners(tokens: int) -> Tensor:
    """Each token has two atoms or three."""
    return torch.arange(5 * tokens // 2, device="cpu") * 2 // 5
