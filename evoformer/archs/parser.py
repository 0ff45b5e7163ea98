"""The one parser for lists of GPUs, however torch, EasyBuild, Spack, CMake or a person wrote them.

Order, spelling and repeats are gone from its result, so they can change nothing downstream.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from evoformer.archs import cpus, entries, gres, listings, pasted
from evoformer.archs.gpus import GPUS, Version
from evoformer.archs.rows import Row
from evoformer.archs.targets import Target
from evoformer.archs.text_files import STANDARD_INPUT, read_text_file
from evoformer.errors import ArchListError, EvoformerError

RELEASE_SET = entries.RELEASE_SET
VARIABLES = ("EVOFORMER_ARCHS", "TORCH_CUDA_ARCH_LIST")

_DECIMAL_COMMA = re.compile(r"(?<![\w.])(?=(\d\d?),(\d)(?![\d.]))")
_FILE_NAME = re.compile(r"[./~][\w./-]*|[\w./-]+\.[a-z]{2,4}")
_PLACES_SHOWN = 8


class GpuList(NamedTuple):
    targets: tuple[Target, ...] = ()  # sorted
    cpus: frozenset[tuple[Version, str]] = frozenset()  # each GPU with its nodes' type, if told
    notes: tuple[str, ...] = ()  # about other makers' GPUs

    @property
    def gpus(self) -> tuple[Version, ...]:
        """The compute capabilities, ascending."""
        return tuple(sorted({target.capability for target in self.targets}))


class UnknownGpuError(ArchListError):
    """A listing has GPUs that it does not name. `known` holds the others."""

    def __init__(self, places: dict[str, list[str]], known: GpuList) -> None:
        self.known, self.gpus = known, known.gpus
        self.unknown = [f"{what}{_located(where)}" for what, where in places.items()]
        self.cure = f"{gres.NAME_THE_TYPE} Or write the list yourself."
        others = f" The others are '{';'.join(map(str, self.gpus))}'." if self.gpus else ""
        super().__init__(f"Unknown: {'; '.join(self.unknown)}. {self.cure}{others}")


def parse_list(text: str) -> GpuList:
    plain = pasted.plain(text)
    rows = listings.read_listing(plain) or listings.read_headless(plain)
    targets: set[Target] = set()
    pairs: set[tuple[Version, str]] = set()
    if not rows:
        rest, resources = gres.extract(plain)
        rows = [Row(gres=resource) for resource in resources]
        rest = pasted.clean(rest)
        _refuse_decimal_commas(rest)
        for name, these in entries.scan_entries(rest):
            targets.update(these)
            pairs |= _paired(these, cpus.of_product(name))
    unknown: dict[str, list[str]] = defaultdict(list)
    foreign: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        for gpu in gres.gpus_of(row.gres, row.features):
            targets.update(gpu.targets)
            pairs |= _paired(gpu.targets, cpus.of_node(row.cpu, row.gres, row.features))
            if gpu.is_foreign:
                foreign[gpu.name].append(row.place)
            elif not gpu.targets:
                unknown[gres.describe_unknown(gpu.name)].append(row.place)
    notes = tuple(gres.describe_foreign(name, _places(where)) for name, where in foreign.items())
    known = GpuList(tuple(sorted(targets)), frozenset(pairs), notes)
    if unknown:
        raise UnknownGpuError(unknown, known)
    if not targets:
        rest = " ".join(notes) or entries.EXAMPLES
        raise ArchListError(f"The list {text[:200]!r} names no GPU. {rest}")
    return known


def read_list(argument: str) -> GpuList:
    """On a command line, what is no list may name a file that holds one, or standard input."""
    if argument != STANDARD_INPUT:
        try:
            return parse_list(argument)
        except ArchListError as error:
            if not os.path.exists(argument) or os.path.isdir(argument):
                if _FILE_NAME.fullmatch(argument):
                    raise ArchListError(f"There is no file {argument!r}, and {error}") from None
                raise
    try:
        return parse_list(read_text_file(argument))
    except UnknownGpuError:
        raise
    except EvoformerError as error:
        raise ArchListError(f"{argument!r}: {error}") from None


def parse_targets(text: str) -> tuple[Target, ...]:
    return parse_list(text).targets


def parse_gpus(text: str) -> tuple[Version, ...]:
    return parse_list(text).gpus


def requested_targets(argument: str | None = None) -> tuple[tuple[Target, ...], str]:
    """What to build, and who asked for it: the argument, else a variable, else nobody."""
    lists = [] if argument is None else [("--archs", argument)]
    lists += [(name, os.environ[name]) for name in VARIABLES if os.environ.get(name, "").strip()]
    origin, text = lists[0] if lists else ("the default list", RELEASE_SET)
    try:
        return (parse_list if argument is None else read_list)(text).targets, origin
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


def _paired(targets: Iterable[Target], cpu: str | None) -> set[tuple[Version, str]]:
    return {(target.capability, cpu) for target in targets} if cpu else set()


def _located(places: list[str]) -> str:
    return f" on {_places(places)}" if any(places) else ""


def _places(places: list[str]) -> str:
    names = [repr(place)[1:-1] for place in dict.fromkeys(places) if place]
    more = f" and {len(names) - _PLACES_SHOWN} more" if len(names) > _PLACES_SHOWN else ""
    return ", ".join(names[:_PLACES_SHOWN]) + more
