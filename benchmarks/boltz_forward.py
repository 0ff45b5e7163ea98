"""Times a whole forward pass of Boltz-2 at its full size, with random weights.

python -m benchmarks.boltz_forward FILE

FILE keeps the features of a random chain and its MSA. If it is missing, Boltz's own pipeline makes
it from the components that `boltz predict` downloads, which needs no GPU.
"""

import argparse
import dataclasses
import importlib
import json
import os
import random
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import evoformer

# In this order, since nothing undoes `accelerate`.
ROUTES = ("pytorch", "cuequivariance", "evoformer")
RESIDUES = "ACDEFGHIKLMNPQRSTVWY"
MSA_DEPTH = 1024
# The defaults of `boltz predict`.
RECYCLING_STEPS, SAMPLING_STEPS = 3, 200

Features = dict[str, Tensor]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("features", type=Path, metavar="FILE")
    parser.add_argument("--tokens", type=int, default=768, help="of a new FILE")
    parser.add_argument("--mols", type=Path, default=Path.home() / ".boltz/mols")
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES)
    arguments = parser.parse_args(argv)
    if not arguments.features.exists():
        torch.save(draw_features(arguments.tokens, arguments.mols), arguments.features)
    if not torch.cuda.is_available():
        raise SystemExit(f"{arguments.features} is ready. Measuring needs an NVIDIA GPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    features = torch.load(arguments.features, "cuda")
    print_table([route for route in ROUTES if route in arguments.routes], features)


def print_table(routes: Sequence[str], features: Features) -> None:
    # As Boltz's command sets them.
    torch.set_float32_matmul_precision("highest")
    os.environ.setdefault("CUEQ_DEFAULT_CONFIG", "1")
    os.environ.setdefault("CUEQ_DISABLE_AOT_TUNING", "1")
    model, seconds = full_model(features["msa"].device), defaultdict[str, float](float)
    for module in model.msa_module, model.pairformer_module:
        module.forward = partial(_timed, seconds, "trunk", module.forward)
    diffusion = model.structure_module
    diffusion.sample = partial(_timed, seconds, "diffusion", diffusion.sample)

    print("| Route | Trunk, s | Diffusion, s | The rest, s | In all, s |\n|---|---|---|---|---|")
    for route in routes:
        model.use_kernels = route == "cuequivariance"
        if route == "evoformer":
            print(evoformer.accelerate(model), file=sys.stderr)
        predict = partial(model, features, max_parallel_samples=1, run_confidence_sequentially=True)
        with torch.inference_mode(), torch.autocast(model.device.type, torch.bfloat16):
            predict(recycling_steps=0, num_sampling_steps=2)  # anything that compiles does so now
            seconds.clear()
            steps = {"recycling_steps": RECYCLING_STEPS, "num_sampling_steps": SAMPLING_STEPS}
            _timed(seconds, "all", predict, **steps)
        parts = seconds["trunk"], seconds["diffusion"]
        cells = [f"{part:.2f}" for part in (*parts, seconds["all"] - sum(parts), seconds["all"])]
        print("|", " | ".join([route, *cells]), "|", flush=True)


def full_model(device: torch.device) -> Any:
    """With the sizes of Boltz's training configuration, and the depths that its command sets."""
    command = _boltz("main")
    atoms = {"atom_encoder_depth": 3, "atom_encoder_heads": 4}
    score_model = {"sigma_data": 16, "dim_fourier": 256, "conditioning_transition_layers": 2}
    score_model |= {"token_transformer_depth": 24, "token_transformer_heads": 16}
    score_model |= {"atom_decoder_depth": 3, "atom_decoder_heads": 4, **atoms}
    confidence = {"pairformer_args": {"num_blocks": 8, "num_heads": 16}, "confidence_args": {}}
    with device, mock.patch("boltz.model.layers.initialize.trunc_normal_init_"):  # it is slow
        model = _boltz("model.models.boltz2").Boltz2(
            **{"atom_s": 128, "atom_z": 16, "token_s": 384, "token_z": 128, "num_bins": 64},
            **{"atom_feature_dim": 388, "alpha_pae": 1.0, "validate_structure": False},
            **{"validation_args": {}, "diffusion_loss_args": {}},
            training_args=SimpleNamespace(),
            embedder_args=atoms,
            score_model_args=score_model,
            confidence_model_args=confidence,
            msa_args=dataclasses.asdict(command.MSAModuleArgs()),
            pairformer_args=dataclasses.asdict(command.PairformerArgsV2()),
            diffusion_process_args=dataclasses.asdict(command.Boltz2DiffusionParams()),
            steering_args=dataclasses.asdict(command.BoltzSteeringParams()),
        )
    torch.manual_seed(0)
    for parameter in model.to(device).parameters():
        if parameter.dim() > 1:  # small enough for a deep stack to stay in range
            nn.init.normal_(parameter, std=0.5 * parameter.shape[-1] ** -0.5)
    return model.eval()


def draw_features(tokens: int, mols: Path) -> Features:
    if not mols.is_dir():
        raise SystemExit(f"{mols} is missing. Run `boltz predict` once, or name its folder: --mols")
    generator = random.Random(0)
    chain = generator.choices(RESIDUES, k=tokens)
    msa = ["".join(chain)] + [
        "".join(generator.choice(RESIDUES) if generator.random() < 0.3 else r for r in chain)
        for _ in range(MSA_DEPTH - 1)
    ]
    with tempfile.TemporaryDirectory() as name:
        folder, processed = Path(name), Path(name, "processed")
        (folder / "msa.a3m").write_text("".join(f">{i}\n{row}\n" for i, row in enumerate(msa)))
        protein = {"id": "A", "sequence": msa[0], "msa": str(folder / "msa.a3m")}
        (folder / "input.yaml").write_text(json.dumps({"sequences": [{"protein": protein}]}))
        _boltz("main").process_inputs(
            [folder / "input.yaml"], folder, None, mols, "", "greedy", boltz2=True
        )
        manifest = _boltz("data.types").Manifest.load(processed / "manifest.json")
        loader = _boltz("data.module.inferencev2").Boltz2InferenceDataModule(
            manifest, processed / "structures", processed / "msa", mols, 0,
            constraints_dir=processed / "constraints",
        ).predict_dataloader()  # fmt: skip
        (batch,) = loader
    return {key: value for key, value in batch.items() if isinstance(value, Tensor)}


def _timed(seconds: dict[str, float], part: str, call: Any, *positional: Any, **named: Any) -> Any:
    """On the clock, since a user waits for the host too."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = call(*positional, **named)
    torch.cuda.synchronize()
    seconds[part] += time.perf_counter() - start
    return result


def _boltz(module: str) -> Any:
    try:
        return importlib.import_module(f"boltz.{module}")
    except ModuleNotFoundError as error:
        raise SystemExit(f"{error}. Install boltz, whose model this times.") from None


if __name__ == "__main__":
    main()
