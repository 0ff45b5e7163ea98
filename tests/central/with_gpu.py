"""For ci/central: takes `-c PROGRAM` as Python does, and runs it on a node with an emulated GPU."""

import sys
from pathlib import Path
from unittest import mock

import torch

import evoformer
from evoformer.doctor import checks, node, torch_builds

ROOT = Path(__file__).parents[2]
assert not Path(evoformer.__file__).is_relative_to(ROOT / "evoformer")
sys.path.insert(0, str(ROOT))  # only now, so that the checkout gives the stand-ins alone

from tests.standin.emulation import emulated  # noqa: E402

if torch.__version__ < "2.2":  # the emulator leaves matrix products to torch, on the CPU
    del checks.LIMITS["float16"]
with_cuda = torch_builds.parse_build(str(torch.__version__), "12.6", "sm_80")
with (
    emulated("sm80"),
    mock.patch.object(node, "installed_torch", lambda: with_cuda),
    mock.patch.object(checks, "torch_device", lambda ordinal: torch.device("cpu")),
    mock.patch.dict("os.environ", EVOFORMER_TARGET="compute_80"),  # PTX gets the brief checks
):
    exec(sys.argv[2], {})
