"""What EVOFORMER_REPLACE does in this environment, found without importing the libraries."""

from dataclasses import dataclass, field

from evoformer import compat
from evoformer.compat import cuequivariance, deepspeed, hook, specs
from evoformer.errors import EvoformerError


@dataclass(frozen=True)
class Replacement:
    libraries: dict[str, str] = field(default_factory=dict)  # what becomes of each
    problem: str | None = None


def examine() -> Replacement:
    """This process started as a job's would, so its own hook is the evidence."""
    try:
        requested = compat.requested_libraries()
    except EvoformerError as error:
        return Replacement(problem=str(error))
    if requested and not hook.is_active():
        return Replacement(
            problem=f"{compat.VARIABLE} is set, but Python did not run evoformer's start-up hook, "
            f"so nothing is replaced. Put {compat.STARTUP_FOLDER} first on PYTHONPATH, or start "
            "programs with `evoformer run`."
        )
    return Replacement({library: _describe(library) for library in requested})


def _describe(library: str) -> str:
    if library == "deepspeed":
        served = "DeepSpeed's Evoformer attention"
        return served if specs.real("deepspeed") else f"{served}. {deepspeed.ABSENCE}"
    if library == "layers":
        return f"the pair layers of {', '.join(compat.MODELS)}"
    return cuequivariance.SERVED
