"""Slurm's generic resources, such as gpu:a100:4(S:0-1), and the GPUs that they stand for."""

import functools
import re
from collections import Counter
from typing import NamedTuple

from evoformer.archs import entries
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
_MIG_SLICE = re.compile(r"\d[cg]\.")
_SITE_SUFFIX = re.compile(r"[_.-][^_.-]*$")
_SHORTEST_STEM = 4  # a cloud's a2-highgpu and p4-large hold neither an A2 nor a P4


class Gpu(NamedTuple):
    name: str  # the site's own; empty if it gave none
    number: int
    targets: tuple[Target, ...]  # empty if the GPU is unknown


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
    vague = [kind for kind in counts if not _is_one_gpu(named[kind])]
    gpus = {kind: Gpu(kind, count, named[kind]) for kind, count in counts.items()}
    # MIG slices with no feature are cut from the node's other GPUs.
    if vague and (feature := _gpu_feature(features) or _gpu_feature(",".join(counts))):
        name, targets = feature
        # Beside a typed GPU, the feature may be about that one.
        is_taken = any(named[kind] == targets for kind in counts)
        for kind in vague:
            if not is_taken or _MIG_SLICE.match(kind):
                gpus[kind] = Gpu(f"{name} {kind}".strip(), counts[kind], targets)
    return tuple(gpus.values())


def describe_unknown(name: str) -> str:
    return f"a GPU of type {name!r}" if name else "a GPU with no type"


def _is_one_gpu(targets: tuple[Target, ...]) -> bool:
    return len({target.capability for target in targets}) == 1


def _identify_type(kind: str) -> tuple[Target, ...]:
    """A type is known to be a GPU's name, so a site's additions, as in a100_ib, are passed over."""
    stem = kind = _FEATURE_PREFIX.sub("", kind)
    while not (targets := entries.identify(stem)):
        stem, found = _SITE_SUFFIX.subn("", stem)
        if not found or len(stem) < _SHORTEST_STEM:
            return ()
    others = [entries.identify(word) for word in re.split(r"[_.-]", kind[len(stem) :])]
    return () if any(other and other != targets for other in others) else targets


def _gpu_feature(features: str) -> tuple[str, tuple[Target, ...]] | None:
    words = [_FEATURE_PREFIX.sub("", word) for word in features.lower().split(",")]
    # A bare number is more often the model of a CPU.
    found = {word: entries.identify(word) for word in words if not word.isdigit()}
    found = {word: targets for word, targets in found.items() if _is_one_gpu(targets)}
    if not _is_one_gpu(sum(found.values(), ())):
        return None
    name = min(found, key=lambda word: entries.product_end(word) is None)
    return name, found[name][:1]
