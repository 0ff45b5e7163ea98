"""BoltzGen. Its single track's attention is already fused, by torch."""

from evoformer.compat.models import boltz, boltz_conditioning, boltz_denoiser
from evoformer.compat.models.replacement import Adapter
from evoformer.compat.replay import roles

ADAPTER = Adapter(
    (
        *boltz.pair_layers("boltzgen.model.layers", "triangular"),
        boltz_denoiser.replacement("boltzgen.model.modules.diffusion"),
        boltz_conditioning.whole("boltzgen.model.modules.diffusion_conditioning"),
        boltz_conditioning.of_pairs("boltzgen.model.modules.encoders"),
    ),
    sources=("boltzgen.",),
    roles=(
        roles.Model("boltzgen.model.models.boltz", "Boltz"),
        roles.Block("boltzgen.model.layers.pairformer", "PairformerLayer"),
        *boltz.sampling("boltzgen.model.modules.diffusion"),
    ),
)
