"""Runs colabfold_batch only so far as to learn its parameters' shapes, and saves random ones."""

import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from alphafold.model.model import RunModel
from colabfold import batch
from colabfold.alphafold import models

from tests.alphafolds.specimens import random_weights

FILE = Path(sys.argv.pop(1))


def save(runner, key, features):
    weights = random_weights(jax.eval_shape(runner.init, key, features))
    flat = {f"{scope}//{name}": w for scope, own in weights.items() for name, w in own.items()}
    np.savez(FILE, **flat)
    sys.exit()


def skip_drawing(runner, *_, **__):
    runner.apply = lambda _, key, features: save(runner, key, features)


with (
    mock.patch.object(models, "get_model_haiku_params", lambda **_: {}),
    mock.patch.object(RunModel, "init_params", skip_drawing),
):
    batch.main()
