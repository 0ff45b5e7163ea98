"""The one parser for lists of GPUs, however torch, EasyBuild, Spack, CMake or a person wrote them.

Order, spelling and repeats are gone from its result, so they can change nothing downstream.
"""

import os
import re
from collections.abc import Iterable, Iterator

from evoformer.archs import native, pasted, products
from evoformer.archs.gpus import GPUS, Version, is_newer_than_known
from evoformer.archs.targets import Target
from evoformer.errors import ArchListError

RELEASE_SET = "6.0;7.0;7.5;8.0+PTX;9.0;10.0;12.0"
VARIABLES = ("EVOFORMER_ARCHS", "TORCH_CUDA_ARCH_LIST")

# Real GPUs that no family serves. They parse, so that the answer can be "too old", not "unknown".
_RETIRED = {Version(*pair) for pair in [(2, 0), (2, 1), (3, 0), (3, 2), (3, 5), (3, 7)]}
_HOPPER = Version(9, 0)
_EXAMPLES = "Write compute capabilities or products, such as '7.0;8.0;9.0+PTX' or 'V100,A100'."

_SEPARATOR = r"\s,;|/"
_WORD = re.compile(rf"[^{_SEPARATOR}]+")
_DECIMAL_COMMA = re.compile(r"(?<![\w.])(?=(\d\d?),(\d)(?![\d.]))")


def _entry(pattern: str) -> re.Pattern[str]:
    pattern = pattern.replace("~", "[ _-]?")
    return re.compile(rf"(?:{pattern})(?P<ptx> ?\+ ?ptx)?(?![^{_SEPARATOR}])")


def _product(pattern: str) -> re.Pattern[str]:
    return _entry(rf"(?:(?:{products.BRANDS})~)*(?:{pattern})(?:~(?:{products.VARIANTS}))*")


_NUMBER = _entry(
    r"(?:(?P<prefix>sm|cc|compute)~)?(?P<digits>[0-9]{1,3})(?:\.(?P<minor>[0-9]))?"
    r"(?P<suffix>[af]?)(?:-(?P<kind>real|virtual))?"
)
_NATIVE = _entry("native|auto")
_NAMES = [
    (_entry("all~major|all"), RELEASE_SET.lower()),
    *((_product(pattern), meaning) for meaning, pattern in products.PRODUCTS.items()),
    *((_entry(re.escape(name)), meaning) for name, meaning in products.ARCHITECTURES.items()),
]
_AMBIGUOUS = [(_product(pattern), choices) for pattern, choices in products.AMBIGUOUS.items()]


def parse_targets(text: str) -> tuple[Target, ...]:
    """The targets that a list asks for, sorted."""
    entries = pasted.clean(text)
    _refuse_decimal_commas(entries)
    targets = set(_scan(entries))
    if not targets:
        raise ArchListError(f"The list {text!r} names no GPU. {_EXAMPLES}")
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
    entries = []
    for target in sorted(remaining):
        ptx = Target(True, target.capability)
        if not target.is_ptx:
            entries.append(f"{target.capability}{target.suffix}{'+PTX' * (ptx in remaining)}")
            remaining.discard(ptx)
        elif target in remaining:
            entries.append(str(target))
    return ";".join(entries)


def _scan(text: str) -> Iterator[Target]:
    # Product names hold spaces, which also separate entries, so the text cannot be split first.
    position = 0
    while word := _WORD.search(text, position):
        targets, position = _read_entry(text, word.start())
        yield from targets


def _read_entry(text: str, start: int) -> tuple[list[Target], int]:
    named = [(found, meaning) for name, meaning in _NAMES if (found := name.match(text, start))]
    if named:
        match, meaning = max(named, key=lambda candidate: candidate[0].end())
        targets = list(_scan(meaning))
    elif found := _NUMBER.match(text, start):
        match, targets = found, [_read_number(found)]
    elif found := _NATIVE.match(text, start):
        match, targets = found, [_machine_code(gpu, "") for gpu in native.local_gpus()]
    else:
        raise _unreadable(text, start)
    if match["ptx"]:
        targets.append(Target(True, max(target.capability for target in targets)))
    return targets, match.end()


def _read_number(match: re.Match[str]) -> Target:
    number, suffix = int(match["digits"]), match["suffix"]
    if match["minor"]:
        gpu = Version(number, int(match["minor"]))
    elif not match["prefix"] and Version(number, 0) in GPUS:
        gpu = Version(number, 0)  # YAML reads 8.0 as a number and writes it back as 8
    else:
        gpu = Version(*divmod(number, 10))

    if gpu not in GPUS and gpu not in _RETIRED and not is_newer_than_known(gpu):
        known = ", ".join(map(str, GPUS))
        raise ArchListError(f"{match[0]!r} is no GPU's compute capability. These are: {known}.")
    first = {"": gpu, "a": _HOPPER, "f": Version(10, 0)}[suffix]
    if gpu < first:
        raise ArchListError(
            f"{match[0]!r} does not exist: the suffix '{suffix}' starts at {first}. Write '{gpu}'."
        )
    if match["prefix"] == "compute" or match["kind"] == "virtual":
        return Target(True, gpu)  # PTX is for later GPUs, which a suffix would rule out
    return _machine_code(gpu, suffix)


def _machine_code(gpu: Version, suffix: str) -> Target:
    # sm_90a loads on every GPU that sm_90 does, and may use all of Hopper's instructions.
    return Target(False, gpu, "a" if gpu == _HOPPER else suffix)


def _refuse_decimal_commas(text: str) -> None:
    for major, minor in _DECIMAL_COMMA.findall(text):
        if Version(int(major), int(minor)) in GPUS:
            raise ArchListError(
                f"'{major},{minor}' is ambiguous: the comma could be a decimal point. Write each "
                f"GPU with a full stop, as in '{major}.{minor}'."
            )


def _unreadable(text: str, start: int) -> ArchListError:
    for pattern, choices in _AMBIGUOUS:
        if match := pattern.match(text, start):
            return ArchListError(
                f"{match[0]!r} is ambiguous: it could be {choices}. Write the compute capability."
            )
    # Quote up to the next number or hard separator, so that a name of several words stays whole.
    entry = re.split(r"[\n,;]| (?=\d+\.\d)", text[start:], maxsplit=1)[0].strip()
    return ArchListError(f"{entry[:60]!r} is not a GPU that evoformer knows. {_EXAMPLES}")
