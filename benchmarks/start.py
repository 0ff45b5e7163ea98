"""Times how long `boltz predict` and `protenix pred` take to reach their forward pass.

python -m benchmarks.start FOLDER

Each runs on the CPU, with a full-size checkpoint of random weights and 20 residues. FOLDER keeps
those, which take 4 GB. It needs the models on PYTHONPATH, as ci/clients installs them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

import evoformer
from benchmarks.predictions import boltz
from tests.clients import shrunk

MODELS = ("boltz", "protenix")
WITHOUT, OWN_DRAWS, OURS = "without evoformer", "evoformer, the model's draws", "evoformer"

# The model's console script, which notes when it has been imported and first calls a module.
SCRIPT = """\
import importlib.metadata, json, pathlib, time

moments = []

def note():
    moments.append((time.time() - {launch}, time.process_time()))
    pathlib.Path("moments.json").write_text(json.dumps(moments))

if {keeps_own_draws}:
    from evoformer.compat.models import checkpoints, initialiser
    initialiser.replace_in = checkpoints.replace_in = lambda _: None
(entry,) = importlib.metadata.entry_points(group="console_scripts", name={program!r})
command = entry.load()
note()

from torch.nn.modules.module import register_module_forward_pre_hook

hook = register_module_forward_pre_hook(lambda *_: note() or hook.remove())
command()
"""


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--repeats", type=int, default=3, help="the least time is shown")
    arguments = parser.parse_args(argv)
    os.environ["LAYERNORM_TYPE"] = "torch"  # or Protenix compiles its own at import
    print("Seconds on the clock / of CPU time.\n")
    print("| Model | Run | Imports | From there to the forward pass | In all |")
    print("|---|---|---|---|---|")
    for model in arguments.models:
        folder = prepared(model, arguments.folder.resolve() / model)
        runs = {route: [] for route in (WITHOUT, OWN_DRAWS, OURS)}
        for route in [*runs] * arguments.repeats:  # in turn, since a machine's load drifts
            runs[route].append(predict(folder, route))
        for route, results in runs.items():
            least = torch.tensor([seconds for seconds, _ in results]).amin(0)
            cells = [f"{clock:.1f} / {cpu:.1f}" for clock, cpu in least.tolist()]
            print("|", " | ".join([model, route, *cells]), "|", flush=True)
        if len({structure for _, structure in runs[OWN_DRAWS] + runs[OURS]}) != 1:
            raise SystemExit(f"{model} wrote different structures for one seed.")
    print("\nUnder evoformer, each model wrote the same structure whoever made the draws.")


def prepared(model: str, folder: Path) -> Path:
    if not (folder / "command.json").exists():
        folder.mkdir(parents=True)
        if model == "protenix":
            command, variables, _ = shrunk.protenix(folder, "protenix_base_default_v1.0.0")
        else:
            command, variables, _ = shrunk.boltz(folder)
            full, path = boltz.build("cpu", is_small=False).model, folder / "boltz2_conf.ckpt"
            small = torch.load(path, weights_only=False)
            training = {"training_args": small["hyper_parameters"]["training_args"]}
            settings = dict(full.hparams) | training
            torch.save(
                small | {"state_dict": full.state_dict(), "hyper_parameters": settings}, path
            )
        command += " " + shrunk.PLAIN_OPTIONS.get(model, "")
        (folder / "command.json").write_text(json.dumps([command.split(), variables]))
    return folder


def predict(folder: Path, route: str) -> tuple[list[list[float]], str]:
    """The table's three pairs of times, and the structure."""
    (program, *options), variables = json.loads((folder / "command.json").read_text())
    home = Path(evoformer.__file__).parents[1]  # last, so that it hides nothing of a model's
    variables |= {"PYTHONPATH": f"{os.environ.get('PYTHONPATH', '')}:{home}"}
    variables |= {"EVOFORMER_REPLACE": "", "CUDA_VISIBLE_DEVICES": ""}
    launcher = [sys.executable] + ([] if route == WITHOUT else ["-m", "evoformer", "run"])
    with tempfile.TemporaryDirectory(dir=folder) as name:
        place = Path(name)
        (place / "command.py").write_text(
            SCRIPT.format(launch=time.time(), keeps_own_draws=route == OWN_DRAWS, program=program)
        )
        words, environment = [*launcher, "command.py", *options], os.environ | variables
        done = subprocess.run(words, cwd=place, env=environment, capture_output=True, text=True)
        structures = list(place.rglob("*.cif"))
        if done.returncode or not structures:
            raise SystemExit(f"{program} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
        imports, whole = json.loads((place / "moments.json").read_text())
        rest = [end - start for start, end in zip(imports, whole, strict=True)]
        return [imports, rest, whole], structures[0].read_text()


if __name__ == "__main__":
    main()
