"""BoltzGen. Its attention with a pair bias is already fused, by torch."""

from evoformer.compat.models import boltz
from evoformer.compat.models.replacement import Adapter
from evoformer.compat.replay import roles

ADAPTER = Adapter(
    boltz.pair_layers("boltzgen.model.layers", "triangular"),
    sources=("boltzgen.",),
    roles=(
        roles.Model("boltzgen.model.models.boltz", "Boltz"),
        roles.Block("boltzgen.model.layers.pairformer", "PairformerLayer"),
        *boltz.diffusion("boltzgen.model.modules.diffusion"),
    ),
)
