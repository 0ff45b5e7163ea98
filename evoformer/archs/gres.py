"""Slurm's generic resources, such as gpu:a100:4(S:0-1), and the GPUs that they stand for."""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from evoformer.archs import entries, products
from evoformer.archs.targets import Target

NAME_THE_TYPE = (
    "Name the product in the GPU's Type in gres.conf and slurm.conf, or in a feature of the node, "
    "such as 'a100' or 'sm_80'."
)

_NULL = "(null)"
_RESOURCE = (
    r"(?:gres[/:])?(?P<name>{})(?::(?P<type>\(null\)|[\w.+-]+))??(?::no_consume)?"
    r"(?:[:=](?P<count>\d[\d.]{{0,11}})[kmgtp]?)?(?:\([^()\s]*\)?)*"
)
_ANY = re.compile(_RESOURCE.format(r"[\w/-]+"))
_IN_A_LIST = re.compile(
    rf"(?<![^\s,;|\"'\[])(?:(?:--)?gres=)?(?:\(null\)|{_RESOURCE.format('(?:gpu|shard|mps)(?=:)')})"
    r"(?<!:)(?![^\s,;|\"'\]])",
    re.IGNORECASE,
)
_COMMA = re.compile(r",(?![^()]*\))")
_MOST_GPUS = 256  # in one node; gpu:3090 is a type
_FEATURE_PREFIX = re.compile(r"^(?:gpu|nvidia|cuda)(?:[_-]?(?:sku|cc|type|model|arch))?[_:=-]?")
# CUDA's and the system's versions look like compute capabilities.
_SOFTWARE_VERSION = re.compile(r"(?:(?:cuda|nvidia)[_:=-]?)?\d+\.\d+")
_MIG_SLICE = re.compile(r"\d[cg]\.")
_TYPE_WORD = re.compile(r"[^_.-]+")
_MOST_TYPE_WORDS = 12
_SHORTEST_PART = 3  # a cloud's a2-highgpu and p4-large hold neither an A2 nor a P4
_WITH_MEMORY = re.compile(rf"({'|'.join(map(re.escape, products.ARCHITECTURES))})\d+(?:gb?)?")
_FOREIGN_PRODUCT = re.compile(rf"(?<![a-z\d])(?:{products.OTHER_MAKERS_PRODUCTS})(?![a-z\d])")
_FOREIGN_MAKER = re.compile(rf"(?<![a-z\d])(?:{products.OTHER_MAKERS})(?![a-z])")


class Gpu(NamedTuple):
    name: str  # the site's own; empty if it gave none
    number: int
    targets: tuple[Target, ...]  # empty if the GPU is unknown
    is_foreign: bool = False  # another maker's than NVIDIA's

    @property
    def is_one_product(self) -> bool:
        return self.is_foreign or _is_one_gpu(self.targets)


def is_gres(word: str) -> bool:
    """Whether a word is a whole list of resources, and nothing else."""
    word = word.lower()
    found = [_ANY.fullmatch(item) for item in _COMMA.split(word)]
    return word == _NULL or all(
        item and (item["type"] or item["count"]) and not entries.identify(item["name"])
        for item in found
    )


def extract(text: str) -> tuple[str, list[str]]:
    """Takes the resources out of a list that holds other spellings too."""
    found = [re.sub(r"(?i)^(?:--)?gres=", "", item[0]) for item in _IN_A_LIST.finditer(text)]
    return _IN_A_LIST.sub(";", text), found


@functools.lru_cache(maxsize=4096)
def count_gpus(text: str) -> Counter[str]:
    """How many GPUs of each type a GRES or TRES string holds."""
    counts: Counter[str] = Counter()
    for item in _COMMA.split(text.lower()):
        if (found := _ANY.fullmatch(item)) and found["name"] == "gpu":
            kind, count = found["type"] or "", int(float(found["count"] or 1))
            if not kind and count > _MOST_GPUS:
                kind, count = found["count"], 1
            counts[kind.replace(_NULL, "")] += count
    if "gres/gpu=" in text.lower():  # a total, which includes the typed ones
        counts[""] -= counts.total() - counts[""]
    return +counts


@functools.lru_cache(maxsize=4096)
def gpus_of(text: str, features: str) -> tuple[Gpu, ...]:
    """A feature names the GPUs whose type does not, if the features agree."""
    counts = count_gpus(text)
    named = {kind: _identify_type(kind) for kind in counts}
    gpus = {
        kind: Gpu(kind, count, named[kind], not named[kind] and _is_foreign_type(kind))
        for kind, count in counts.items()
    }
    vague = [kind for kind, gpu in gpus.items() if not gpu.is_one_product]
    # MIG slices with no feature are cut from the node's other GPUs.
    if vague and (feature := _gpu_feature(features) or _gpu_feature(",".join(counts))):
        name, targets = feature
        # Beside a typed GPU, the feature may be about that one.
        is_taken = any(named[kind] == targets for kind in counts)
        for kind in vague:
            if not is_taken or _MIG_SLICE.match(kind):
                gpus[kind] = Gpu(f"{name} {kind}".strip(), counts[kind], targets)
    elif list(gpus) == [""] and (product := _foreign_feature(features)):
        gpus[""] = Gpu(product, counts[""], (), is_foreign=True)
    return tuple(gpus.values())


def describe_unknown(name: str) -> str:
    return f"a GPU of type {name!r}" if name else "a GPU with no type"


def describe_foreign(name: str, place: str) -> str:
    return f"{name}{f' on {place}' if place else ''} is not NVIDIA's, so it is left out."


def _is_one_gpu(targets: tuple[Target, ...]) -> bool:
    return len({target.capability for target in targets}) == 1


def _identify_type(kind: str) -> tuple[Target, ...]:
    """A type is known to be a GPU's name, so a site's additions, as in ib_a100, are passed over."""
    if _SOFTWARE_VERSION.fullmatch(kind):
        return ()
    kind = _FEATURE_PREFIX.sub("", kind)
    if whole := entries.identify(kind):
        return whole
    names = list(_names_in(kind))
    capabilities = [{target.capability for target in targets} for targets in names]
    # As in ampere_a100, the most exact name counts if the others allow it.
    for targets, these in zip(names, capabilities, strict=True):
        if all(these <= others for others in capabilities):
            return targets
    return ()


def _names_in(kind: str) -> Iterator[tuple[Target, ...]]:
    """What each longest run of words stands for."""
    words, done = list(_TYPE_WORD.finditer(kind))[:_MOST_TYPE_WORDS], 0
    for index, first in enumerate(words):
        for last in reversed(words[index:]) if first.start() >= done else ():
            part = kind[first.start() : last.end()]
            if architecture := _WITH_MEMORY.fullmatch(part):
                part = architecture[1]
            is_name = len(part) >= _SHORTEST_PART and not _SOFTWARE_VERSION.fullmatch(part)
            if is_name and (targets := entries.identify(part)):
                yield targets
                done = last.end()
                break


def _is_foreign_type(kind: str) -> bool:
    return bool(_FOREIGN_PRODUCT.search(kind) or _FOREIGN_MAKER.search(kind))


def _foreign_feature(features: str) -> str | None:
    """A maker's name alone is more often that of the CPU."""
    words = features.lower().split(",")
    if any(_identify_type(word) for word in words if not word.isdigit()):
        return None
    return next(filter(_FOREIGN_PRODUCT.search, words), None)


def _gpu_feature(features: str) -> tuple[str, tuple[Target, ...]] | None:
    words = [
        _FEATURE_PREFIX.sub("", word)
        for word in features.lower().split(",")
        if not _SOFTWARE_VERSION.fullmatch(word)
    ]
    # A bare number is more often the model of a CPU.
    found = {word: entries.identify(word) for word in words if not word.isdigit()}
    found = {word: targets for word, targets in found.items() if _is_one_gpu(targets)}
    if not _is_one_gpu(sum(found.values(), ())):
        return None
    name = min(found, key=lambda word: entries.product_end(word) is None)
    return name, found[name][:1]
