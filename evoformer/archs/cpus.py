"""The CPU types that NVIDIA's GPUs are paired with, named as by `uname -m`."""

import functools
import re

BY_ELF_MACHINE = {21: "ppc64le", 62: "x86_64", 183: "aarch64"}

_NAMES = {name: name for name in BY_ELF_MACHINE.values()} | {"amd64": "x86_64", "arm64": "aarch64"}
# These are sold only on one board with an Arm CPU.
_WITH_ARM = re.compile(
    r"(?<![a-z])(?:nvidia)?(?:gh200|gb10|gb[23]00|grace.?hopper|dgx.?spark|jetson)(?!\d)", re.I
)


def identify(word: str) -> str | None:
    return _NAMES.get(word.strip().lower().replace("-", "_"))


def of_product(name: str) -> str | None:
    """The CPU type that comes with a GPU, if there is no choice."""
    return "aarch64" if _WITH_ARM.search(name) else None


@functools.lru_cache(maxsize=4096)
def of_node(stated: str, gres: str, features: str) -> str | None:
    """sinfo has no column for it, and Slurm does not know it until the node has started."""
    named = set(filter(None, map(identify, features.split(","))))
    feature = named.pop() if len(named) == 1 else None
    return identify(stated) or feature or of_product(f"{gres} {features}")
