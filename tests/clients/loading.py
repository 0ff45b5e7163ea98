"""Imports a model's module in the same way, whichever test comes first."""

import importlib
from unittest import mock

import torch


def load_module(name):
    if torch.cuda.is_available() or not name.startswith("openfold3."):
        return importlib.import_module(name)
    from openfold3.core.kernels import cueq_utils

    # It takes the cuEquivariance route only where it sees a GPU.
    with mock.patch.object(
        cueq_utils, "is_cuequivariance_available", cueq_utils.is_cuequivariance_installed
    ):
        return importlib.import_module(name)
