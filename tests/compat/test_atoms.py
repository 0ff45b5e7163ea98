"""The sums between atoms and tokens equal products with the matrix of atoms by tokens."""

import torch

from evoformer.compat.models.atoms import Tokens
from tests.ops.common import normal


def test_atoms_in_any_order_with_padding_and_an_empty_token():
    owners = torch.tensor([[3, 0, 0, 1, 3, 0, 0], [1, 1, 2, 2, 2, 3, 0]])
    shares = torch.tensor([[1, 1, 1, 1, 1, 0, 0], [1, 1, 1, 1, 1, 1, 0]]).float()
    tokens = Tokens(owners[:, None], shares[:, None], 4)
    matrix = (torch.eye(4)[owners] * shares[..., None])[:, None]
    of_atoms, of_tokens = normal((2, 3, 7, 8)), normal((2, 3, 4, 8), seed=1)
    torch.testing.assert_close(tokens.sums(of_atoms + 30), matrix.mT @ (of_atoms + 30))
    means = (matrix / (matrix.sum(2, keepdim=True) + 1e-6)).mT @ (-of_atoms).relu()
    torch.testing.assert_close(tokens.pooled(torch.neg, of_atoms, 1e-6), means)
    for addend in of_atoms, of_atoms[:, :1]:
        torch.testing.assert_close(tokens.added_to(addend, of_tokens), addend + matrix @ of_tokens)
