"""Reads the entries of a clean, lower-case list: numbers, products and architectures."""

import contextlib
import functools
import re
from collections.abc import Iterator

from evoformer.archs import native, products
from evoformer.archs.families import has_arch_specific_family
from evoformer.archs.gpus import GPUS, Version, is_newer_than_known
from evoformer.archs.targets import Target
from evoformer.errors import ArchListError

RELEASE_SET = "6.0;7.0;7.5;8.0+PTX;9.0;10.0;12.0"

# Real GPUs that no family serves. They parse, so that the answer can be "too old", not "unknown".
_RETIRED = {Version(*pair) for pair in [(2, 0), (2, 1), (3, 0), (3, 2), (3, 5), (3, 7)]}
_HOPPER = Version(9, 0)
EXAMPLES = "Write compute capabilities or products, such as '7.0;8.0;9.0+PTX' or 'V100,A100'."

_SEPARATOR = r"\s,;|/"
_WORD = re.compile(rf"[^{_SEPARATOR}]+")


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
_PRODUCTS = [(_product(pattern), meaning) for meaning, pattern in products.PRODUCTS.items()]
_NAMES = [
    (_entry("all~major|all"), RELEASE_SET.lower()),
    *_PRODUCTS,
    *((_entry(re.escape(name)), meaning) for name, meaning in products.ARCHITECTURES.items()),
]
_AMBIGUOUS = [(_product(pattern), choices) for pattern, choices in products.AMBIGUOUS.items()]


def scan(text: str) -> Iterator[Target]:
    for _, targets in scan_entries(text):
        yield from targets


def scan_entries(text: str) -> Iterator[tuple[str, list[Target]]]:
    # Product names hold spaces, which also separate entries, so the text cannot be split first.
    position = 0
    while word := _WORD.search(text, position):
        targets, position = _read_entry(text, word.start())
        yield text[word.start() : position], targets


def product_end(text: str, start: int = 0) -> int | None:
    """Where the name of a product ends, if one begins at `start`."""
    return max(
        (found.end() for name, _ in _PRODUCTS if (found := name.match(text, start))), default=None
    )


@functools.lru_cache(maxsize=4096)
def identify(word: str) -> tuple[Target, ...]:
    """What a word that a site chose stands for; nothing, unless the whole word names a GPU."""
    number = _NUMBER.fullmatch(word)
    is_capability = number and (number["prefix"] or number["minor"])
    if is_capability or word in products.ARCHITECTURES or product_end(word) == len(word):
        with contextlib.suppress(ArchListError):
            return tuple(scan(word))
    return ()


def _read_entry(text: str, start: int) -> tuple[list[Target], int]:
    named = [(found, meaning) for name, meaning in _NAMES if (found := name.match(text, start))]
    if named:
        match, meaning = max(named, key=lambda candidate: candidate[0].end())
        targets = list(scan(meaning))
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
    return Target(False, gpu, "a" if has_arch_specific_family(gpu) else suffix)


def _unreadable(text: str, start: int) -> ArchListError:
    for pattern, choices in _AMBIGUOUS:
        if match := pattern.match(text, start):
            return ArchListError(
                f"{match[0]!r} is ambiguous: it could be {choices}. Write the compute capability."
            )
    # Quote up to the next number or hard separator, so that a name of several words stays whole.
    entry = re.split(r"[\n,;]| (?=\d+\.\d)", text[start:], maxsplit=1)[0].strip()
    return ArchListError(f"{entry[:60]!r} is not a GPU that evoformer knows. {EXAMPLES}")
