"""The one parser for lists of GPUs, however torch, EasyBuild, Spack, CMake or a person wrote them.

Order, spelling and repeats are gone from its result, so they can change nothing downstream.
"""

import os
import re
from collections.abc import Iterable

from evoformer.archs import entries, gres, listings, pasted
from evoformer.archs.gpus import GPUS, Version
from evoformer.archs.targets import Target
from evoformer.errors import ArchListError

RELEASE_SET = entries.RELEASE_SET
VARIABLES = ("EVOFORMER_ARCHS", "TORCH_CUDA_ARCH_LIST")

_DECIMAL_COMMA = re.compile(r"(?<![\w.])(?=(\d\d?),(\d)(?![\d.]))")
_PLACES_SHOWN = 8


class UnknownGpuError(ArchListError):
    """Slurm lists GPUs without saying which they are. `gpus` holds those that it does name."""

    def __init__(self, places: dict[str, list[str]], known: set[Target]) -> None:
        self.gpus = tuple(sorted({target.capability for target in known}))
        self.unknown = [f"{what}{_located(where)}" for what, where in places.items()]
        self.cure = f"{gres.NAME_THE_TYPE} Or write the list yourself."
        others = f" The others are '{';'.join(map(str, self.gpus))}'." if known else ""
        super().__init__(f"Unknown: {'; '.join(self.unknown)}. {self.cure}{others}")


def parse_targets(text: str) -> tuple[Target, ...]:
    """The targets that a list asks for, sorted."""
    plain = pasted.plain(text)
    rows = listings.read_listing(plain) or listings.read_headless(plain)
    targets: set[Target] = set()
    if not rows:
        rest, resources = gres.extract(plain)
        rows = [listings.Row(gres=resource) for resource in resources]
        rest = pasted.clean(rest)
        _refuse_decimal_commas(rest)
        targets.update(entries.scan(rest))
    unknown: dict[str, list[str]] = {}
    for row in rows:
        for gpu in gres.gpus_of(row.gres, row.features):
            targets.update(gpu.targets)
            if not gpu.targets:
                unknown.setdefault(gres.describe_unknown(gpu.name), []).append(row.place)
    if unknown:
        raise UnknownGpuError(unknown, targets)
    if not targets:
        raise ArchListError(f"The list {text[:200]!r} names no GPU. {entries.EXAMPLES}")
    return tuple(sorted(targets))


def parse_gpus(text: str) -> tuple[Version, ...]:
    """The compute capabilities that a list names, ascending."""
    return tuple(sorted({target.capability for target in parse_targets(text)}))


def requested_targets(argument: str | None = None) -> tuple[tuple[Target, ...], str]:
    """What to build, and who asked for it: the argument, else a variable, else nobody."""
    lists = [] if argument is None else [("--archs", argument)]
    lists += [(name, os.environ[name]) for name in VARIABLES if os.environ.get(name, "").strip()]
    origin, text = lists[0] if lists else ("the default list", RELEASE_SET)
    try:
        return parse_targets(text), origin
    except ArchListError as error:
        raise ArchListError(f"{origin}: {error}") from None


def format_targets(targets: Iterable[Target]) -> str:
    """A list in torch's spelling that parses back to `targets`."""
    remaining = set(targets)
    words = []
    for target in sorted(remaining):
        ptx = Target(True, target.capability)
        if not target.is_ptx:
            words.append(f"{target.capability}{target.suffix}{'+PTX' * (ptx in remaining)}")
            remaining.discard(ptx)
        elif target in remaining:
            words.append(str(target))
    return ";".join(words)


def _refuse_decimal_commas(text: str) -> None:
    for major, minor in _DECIMAL_COMMA.findall(text):
        if Version(int(major), int(minor)) in GPUS:
            raise ArchListError(
                f"'{major},{minor}' is ambiguous: the comma could be a decimal point. Write each "
                f"GPU with a full stop, as in '{major}.{minor}'."
            )


def _located(places: list[str]) -> str:
    names = [repr(place)[1:-1] for place in dict.fromkeys(places) if place]
    more = f" and {len(names) - _PLACES_SHOWN} more" if len(names) > _PLACES_SHOWN else ""
    return f" on {', '.join(names[:_PLACES_SHOWN])}{more}" if names else ""
