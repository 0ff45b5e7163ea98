"""Real AlphaFold programs, unedited. ci/jaxes runs these under `evoformer run`."""

import importlib.util

if importlib.util.find_spec("haiku") is None:
    collect_ignore_glob = ["*"]
else:
    from tests.jax.conftest import one_family  # noqa: F401
