"""BoltzGen. Its attention with a pair bias is already fused, by torch."""

from evoformer.compat.models import boltz
from evoformer.compat.models.replacement import Adapter

ADAPTER = Adapter(boltz.pair_layers("boltzgen.model.layers", "triangular"), ("boltzgen.",))
