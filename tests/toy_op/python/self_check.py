from collections.abc import Iterator

import torch
from evoformer._ops.square.api import square

from evoformer._torch.trial import Trial


def trials(dtype: torch.dtype, is_brief: bool) -> Iterator[Trial]:
    x = torch.linspace(-3, 3, 300).to(dtype)
    yield Trial("300 elements", square, lambda x: x * x, learned={"x": x})
