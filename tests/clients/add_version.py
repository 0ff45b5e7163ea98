"""Adds the model that is on the path to the table of known code. See ci/slow/add-version."""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
import torch

from evoformer.compat import model_of
from evoformer.compat.models import alignment, functions, initialiser, install, known
from tests.clients import loops, specimens, trial
from tests.known_code import key_of, list_rows, save


def guarded(models):
    """Children first, so that a fault is shown where it is."""
    for model in models:
        for layer in reversed(list(model.modules())):
            if guard := install.guard_of(layer):
                yield guard, layer


def rows_of(guard, layer):
    """The layer's own, and then its parts'."""
    return [
        known.Row(
            known.name_of(type(p.module)), p.code.digest, True, [], dict(sorted(p.holds.items()))
        )
        for p in guard.parts_of(layer)
    ]


def add(models, release, rows, declined=()):
    """Changes `rows`, and returns the faults. Code that is already there is not tried again."""
    faults, by_key = [], {key_of(row): row for row in rows}
    tried = set(by_key)
    for guard, layer in guarded(models):
        found, name = rows_of(guard, layer), type(layer).__name__
        if refused := [row for row in found if _is_declined(row, by_key, declined)]:
            found = [row._replace(is_served=False) for row in refused]
        elif not tried.issuperset(map(key_of, found)):
            print(f"Trying {name}", flush=True)
            faults += [f"{name}: {fault}" for fault in trial.faults(guard, layer)]
        tried.update(map(key_of, found))
        list_rows(found, release, rows, by_key)
    return faults


def _is_declined(row, by_key, declined=()):
    return row.name.rpartition(".")[2] in declined or not by_key.get(key_of(row), row).is_served


def replaceable_functions():
    """Of the model that has been imported."""
    modules = [module for name, module in sys.modules.items() if model_of(name)]
    names = initialiser.NAME, alignment.NAME
    found = [functions.defined_in(module, name) for module in modules for name in names]
    return [*filter(None, found), *loops.own_functions()]


def add_functions(found, release, rows, declined=()):
    """As `add` does."""
    faults, by_key = [], {key_of(row): row for row in rows}
    for own in found:
        row = functions.row_of(own)._replace(is_served=own.__name__ not in declined)
        if row.is_served and key_of(row) not in by_key:
            print(f"Trying {row.name}", flush=True)
            faults += [f"{row.name}: {fault}" for fault in FUNCTION_TRIALS[own.__name__](own)]
        list_rows([row], release, rows, by_key)
    return faults


def initialiser_faults(own):
    """Our draws suit only code that copies them to the weights as they are."""
    if drawn_by(own) != drawn_by(initialiser.with_quick_draws(own)):
        yield "it gives other weights with our draws"


def alignment_faults(own):
    """On weighted points far off centre, half of which fit their mirror image best."""
    generator = torch.Generator().manual_seed(0)
    moving, noise = 20 * torch.randn(2, 8, 100, 3, generator=generator)
    fixed = (moving + noise / 4) @ torch.randn(8, 3, 3, generator=generator) + 300
    weights, mask = torch.rand(2, 8, 100, generator=generator)
    tensors = moving - 100, fixed, weights, (mask > 0.2).float()
    if (own(*tensors) - alignment.aligned(*tensors)).abs().max() > 1e-3:
        yield "it gives other coordinates than ours"


FUNCTION_TRIALS = {initialiser.NAME: initialiser_faults, alignment.NAME: alignment_faults}
FUNCTION_TRIALS |= dict.fromkeys(loops.CALLS, loops.faults)


def drawn_by(initialise):
    """The weights' bytes, and what NumPy draws next."""
    np.random.seed(0)
    initialise(weights := torch.empty(384, 1536), scale=2.0)
    return weights.numpy().tobytes(), np.random.random()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", help="such as boltz==2.2.1")
    parser.add_argument("--check", action="store_true", help="only say whether all of it is known")
    parser.add_argument(
        "--decline", action="append", default=[], metavar="CLASS",
        help="list this class as one that computes something else, to be left without a word",
    )  # fmt: skip
    parser.add_argument("--table", type=Path, default=known.PATH)
    options = parser.parse_args()
    package, _, version = options.release.partition("==")
    if package not in specimens.BUILDERS or not version:
        parser.error(f"give PACKAGE==VERSION, for one of {', '.join(specimens.BUILDERS)}")

    os.environ["LAYERNORM_TYPE"] = "torch"  # or Protenix compiles its own at import
    models, rows = specimens.of(package), known.load(options.table)
    if options.check:
        listed = {key_of(row): row for row in rows}
        needed = list(map(functions.row_of, replaceable_functions()))
        for guard, layer in guarded(models):
            found = rows_of(guard, layer)
            needed += [] if any(_is_declined(row, listed) for row in found) else found
        faults = [f"{row.name} is not known" for row in needed if key_of(row) not in listed]
    else:
        faults = add(models, f"{package} {version}", rows, options.decline)
        faults += add_functions(
            replaceable_functions(), f"{package} {version}", rows, options.decline
        )
    if faults:
        sys.exit("\n".join([*dict.fromkeys(faults), "The table is as it was."]))
    if not options.check:
        save(rows, options.table)
    print(f"{package} {version} is known.")


if __name__ == "__main__":
    main()
