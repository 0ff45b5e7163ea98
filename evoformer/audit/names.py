"""The paths that the audit reports, in which an image is named as in all.tar[op:1 linux/arm64]."""

import re

from evoformer.archs import cpus

_PART = re.compile(r"(?:\[[^\[\]]*\]|[^/])+")
_PLATFORM = re.compile(r"(.*?\[[^\[\]]*?)\blinux/(\w+)[\w/]*\]")


def parts_of(path: str) -> list[str]:
    """A slash in an image's name parts nothing."""
    return [""] * path.startswith("/") + _PART.findall(path)


def last_parts(path: str, count: int = 1) -> str:
    return "/".join(parts_of(path)[-count:])


def folder_of(path: str) -> str:
    return "/".join(parts_of(path)[:-1])


def platform_of(path: str) -> tuple[str, str] | None:
    """The image and the CPU type, for a path in an image that was saved for several."""
    found = _PLATFORM.match(path)
    return (found[1], cpus.identify(found[2]) or found[2]) if found else None


def library_of(path: str) -> str:
    """The members of a static library count together."""
    return re.sub(r"(?<=\.a)\([^/]*\)$", "", path)
