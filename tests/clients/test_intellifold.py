"""IntelliFold's PyTorch model wraps DeepSpeed's raw entry points in ops of its own."""

import pytest
import torch

from tests.clients.compare import compare
from tests.ops.common import BF16


@pytest.fixture
def ops_on_this_device(site, real_deepspeed):
    from intellifold.openfold.utils.kernel import traceable_evoformer_attn as ops

    if site.device == "cpu" and torch.cuda.is_available():
        pytest.skip("beside a GPU, its wrapper refuses CPU tensors")
    # It registers them for CUDA alone.
    library = torch.library.Library("evoformer_attn", "IMPL")
    for name in ("deepspeed_evoformer_attention", "deepspeed_evoformer_attention_bwd"):
        library.impl(name, getattr(ops, f"{name}_impl"), "CPU")
    yield
    library._destroy()


@pytest.mark.parametrize(("heads", "width"), [(4, 32), (8, 8), (8, 64)])
def test_triangle_attention(site, ops_on_this_device, heads, width):
    from intellifold.openfold.model.triangular_attention import TriangleAttention

    mask = site.pair_padding(1)
    layer, route = TriangleAttention(128, width, heads), {"use_deepspeed_evo_attention": True}
    compare(site, layer, [(*mask.shape, 128)], {"mask": mask}, route, BF16, passes=(2, 1))
