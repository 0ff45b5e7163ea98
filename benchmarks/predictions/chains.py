"""A made-up complex, from tensors alone: no chemical components, no files and no network."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

Features = dict[str, Tensor]

# Of each amino acid, in the order ARNDCQEGHILKMFPSTWYV that the models share.
HEAVY_ATOMS = (5, 11, 8, 8, 6, 9, 9, 4, 10, 8, 8, 9, 8, 11, 7, 6, 7, 14, 12, 7)
AMINO_ACIDS = len(HEAVY_ATOMS)
UNKNOWN, GAP, RESIDUE_TYPES = 20, 31, 32  # in AlphaFold 3's alphabet
ALPHA_CARBON, BETA_CARBON = 1, 4  # within a residue, after N, CA, C and O


class Chains:
    """Two proteins, and then a ligand with a token for each atom if `ligand_atoms` is not zero.

    The sizes alone decide each tensor's shape. The seed decides all values, and which token has how
    many atoms. No global generator is used.
    """

    def __init__(
        self, tokens: int, seed: int, templates: int, msa_rows: int, ligand_atoms: int = 0
    ) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        residues = tokens - ligand_atoms
        self.tokens, self.token = tokens, torch.arange(tokens)
        self.is_ligand = self.token >= residues
        self.chain = (self.token >= residues // 2).long() + self.is_ligand
        protein = torch.randperm(residues, generator=self.generator) % AMINO_ACIDS
        self.sequence = pad(protein, (0, ligand_atoms), value=UNKNOWN)

        self.atom_counts = pad(torch.tensor(HEAVY_ATOMS)[protein], (0, ligand_atoms), value=1)
        self.first_atom = self.atom_counts.cumsum(0) - self.atom_counts
        self.token_of_atom = self.token.repeat_interleave(self.atom_counts)
        self.atoms = len(self.token_of_atom)
        centre = torch.where(self.atom_counts > BETA_CARBON, BETA_CARBON, ALPHA_CARBON)
        self.representative_atom = self.first_atom + centre * ~self.is_ligand
        self.frame_atoms = (self.first_atom[:, None] + torch.arange(3)) % self.atoms

        self.msa = self.mutants(msa_rows)
        self.msa[0] = self.sequence
        self.template_sequences = self.mutants(templates)
        self.template_mask = self.chance(0.9, templates, tokens).float() * ~self.is_ligand
        trace = (3.8 * normalize(self.normal(templates, tokens, 1, 3), dim=-1)).cumsum(1)
        # [templates, tokens, 4, 3]: N, CA, C and CB.
        self.template_atoms = trace + self.normal(templates, tokens, 4, 3)
        self.template_atoms *= self.template_mask[..., None, None]

    def features(self, residue_types: int, elements: int, first_residue: int = 0) -> Features:
        """Those in AlphaFold 3's table of inputs, under its names, with no batch axis."""
        msa = self.msa + first_residue
        deletions = self.integers(4, *msa.shape) * self.chance(0.05, *msa.shape)
        counts = torch.zeros(residue_types, self.tokens).scatter_add(0, msa, torch.ones(msa.shape))
        return {
            "token_index": self.token,
            "residue_index": self.token - torch.searchsorted(self.chain, self.chain),
            "asym_id": self.chain,
            "entity_id": self.chain,
            "sym_id": torch.zeros_like(self.chain),
            "token_bonds": torch.diag(self.is_ligand[:-1].float(), 1),
            "restype": one_hot(msa[0], residue_types),
            "msa": msa,
            "msa_mask": torch.ones(msa.shape),
            "profile": counts.T.contiguous() / len(msa),
            "has_deletion": (deletions > 0).float(),
            "deletion_value": torch.atan(deletions / 3) * 2 / torch.pi,
            "deletion_mean": deletions.float().mean(0),
            "ref_pos": 1.5 * self.normal(self.atoms, 3),
            "ref_mask": torch.ones(self.atoms),
            "ref_charge": self.chance(0.02, self.atoms).float(),
            "ref_element": one_hot(6 + self.integers(3, self.atoms), elements),
            "ref_atom_name_chars": one_hot(self.integers(64, self.atoms, 4), 64),
            "ref_space_uid": self.token_of_atom,
        }

    def template_distogram(self, bins: int) -> Tensor:
        """[templates, tokens, tokens, bins], of the beta carbons' distances."""
        beta = self.template_atoms[:, :, 3]
        edges = torch.linspace(3.25, 50.75, bins - 1)
        distogram = torch.eye(bins)[torch.bucketize(torch.cdist(beta, beta), edges)]
        return distogram * self.template_pair_mask()[..., None]

    def template_directions(self) -> Tensor:
        """[templates, tokens, tokens, 3], the unit vectors between alpha carbons."""
        alpha = self.template_atoms[:, :, ALPHA_CARBON]
        directions = normalize(alpha[:, None] - alpha[:, :, None], dim=-1)
        return directions * self.template_pair_mask()[..., None]

    def template_pair_mask(self) -> Tensor:
        return self.template_mask[:, :, None] * self.template_mask[:, None]

    def mutants(self, rows: int) -> Tensor:
        is_changed = self.chance(0.3, rows, self.tokens) & ~self.is_ligand
        return torch.where(is_changed, self.integers(AMINO_ACIDS, rows, self.tokens), self.sequence)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def integers(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator)

    def chance(self, probability: float, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator) < probability


def padded(tensor: Tensor, rows: int, value: float = 0) -> Tensor:
    """With at least so many rows."""
    filler = tensor.new_full((max(0, rows - len(tensor)), *tensor.shape[1:]), value)
    return torch.cat([tensor, filler])


def batch_of_one(features: Features) -> Features:
    return {name: tensor[None] for name, tensor in features.items()}
