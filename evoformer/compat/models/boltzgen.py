"""BoltzGen. Its single track's attention is already fused, by torch."""

from evoformer.compat.models import boltz, boltz_denoiser
from evoformer.compat.models.replacement import Adapter
from evoformer.compat.replay import roles

ADAPTER = Adapter(
    (
        *boltz.pair_layers("boltzgen.model.layers", "triangular"),
        boltz_denoiser.replacement("boltzgen.model.modules.diffusion"),
    ),
    sources=("boltzgen.",),
    roles=(
        roles.Model("boltzgen.model.models.boltz", "Boltz"),
        roles.Block("boltzgen.model.layers.pairformer", "PairformerLayer"),
        *boltz.sampling("boltzgen.model.modules.diffusion"),
    ),
)
