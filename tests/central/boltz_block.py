"""For ci/central: a real Boltz block, saved without evoformer and then compared under it."""

import sys

import torch
from boltz.model.layers.pairformer import PairformerNoSeqLayer

torch.manual_seed(0)
block = PairformerNoSeqLayer(128).eval()
for parameter in block.parameters():  # many start as zeros
    torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
z, kept = torch.randn(1, 19, 19, 128), (torch.arange(19) < 17).float()
with torch.no_grad():
    update = (block(z, (kept[:, None] * kept)[None]) - z)[:, :17, :17]

if sys.argv[1] == "save":
    assert "evoformer" not in sys.modules
    torch.save(update, "update.pt")
else:
    expected = torch.load("update.pt")
    error = ((update - expected).norm() / expected.norm()).item()
    print(f"Python {sys.executable}, torch {torch.__version__}: {error:.1e} off", flush=True)
    assert error < 1e-5
