"""Sums from atoms to their tokens, and back, with no matrix of atoms by tokens and no atomics."""

from typing import NamedTuple

import torch
from torch import Tensor


class Tokens(NamedTuple):
    """Values are [batch, samples, atoms or tokens, channels]."""

    owners: Tensor  # [batch, atoms]: each one's token
    shares: Tensor  # the same shape: 1, or 0 for padding
    length: int  # in tokens

    def sums(self, values: Tensor) -> Tensor:
        return self._weighed(values, self.shares)

    def means(self, values: Tensor, eps: float) -> Tensor:
        totals = self.sums(torch.ones_like(self.shares)[:, None, :, None])[:, 0, :, 0]
        return self._weighed(values, self.shares / (totals.gather(1, self.owners) + eps))

    def added_to(self, of_atoms: Tensor, of_tokens: Tensor) -> Tensor:
        rows = self._rows(of_tokens.shape[1]).flatten()
        spread = of_tokens.flatten(0, 2).index_select(0, rows).view(of_atoms.shape)
        return torch.addcmul(of_atoms, spread, self.shares[:, None, :, None])

    def _rows(self, samples: int) -> Tensor:
        """Each atom's token, among those of all the samples."""
        starts = torch.arange(len(self.owners) * samples, device=self.owners.device) * self.length
        return starts.view(-1, samples, 1) + self.owners[:, None]

    def _weighed(self, values: Tensor, weights: Tensor) -> Tensor:
        batch, samples, _, channels = values.shape
        rows, order = self._rows(samples).flatten().sort(stable=True)
        starts = torch.searchsorted(
            rows, torch.arange(batch * samples * self.length, device=rows.device)
        )
        weights = weights[:, None].expand(-1, samples, -1).flatten()[order].to(values.dtype)
        with torch.autocast(values.device.type, enabled=False):
            sums = torch.nn.functional.embedding_bag(
                order, values.reshape(-1, channels), starts, mode="sum", per_sample_weights=weights
            )
        return sums.view(batch, samples, self.length, channels)
