"""Reads a PTX text's target, ISA version, kernels and constants."""

import re
import sys

from evoformer._binary.image import Image
from evoformer._binary.limits import Unreadable
from evoformer.archs.gpus import Version
from evoformer.archs.targets import Target

_COMMENT = re.compile(rb"/(?:/[^\n]*|\*.*?(?:\*/|\Z))", re.DOTALL)
_STRING = re.compile(rb'"[^"\n]*"')
_HEAD = re.compile(rb"\s*\.version\s+(\d\d?)\.(\d\d?)\s+\.target\s+(?:sm|compute)_(\d{2,3})([af]?)")
_ENTRY = re.compile(rb"\.entry\s+([\w$%]+)[^{;]*([{;]?)")
_CONSTANT = re.compile(rb"\.global\s[^;\n]*\.u32\s+(\w+)(?:\s*=\s*(\d+))?;")
_GLOBAL_WRITE = re.compile(
    rb"\b(?:st|red|atom)\.(?![\w.:]*\b(?:param|local|shared)\b)|\bcp\.[\w.]*bulk|\bcall\b"
)

# ISA N.x came with CUDA (N + 4).x, except for these.
_FIRST_CUDA = {
    Version(6, 0): Version(9, 0),
    Version(6, 1): Version(9, 1),
    Version(6, 2): Version(9, 2),
    Version(6, 3): Version(10, 0),
    Version(6, 4): Version(10, 1),
    Version(6, 5): Version(10, 2),
    Version(8, 6): Version(12, 7),
    Version(8, 7): Version(12, 8),
    Version(8, 8): Version(12, 9),
}


def looks_like_ptx(start: bytes) -> bool:
    return bool(_HEAD.match(_COMMENT.sub(b" ", start)))


def read_ptx(data: bytes) -> Image:
    text = _code(data)
    head = _HEAD.match(text)
    if not head:
        raise Unreadable("it does not start with the .version and .target of PTX")
    entries = _ENTRY.findall(text)
    if text.count(b"{") != text.count(b"}") or not all(end for _, end in entries):
        raise Unreadable("it is cut off in the middle of a function")
    isa = Version(int(head[1]), int(head[2]))
    return Image(
        Target(True, Version(*divmod(int(head[3]), 10)), head[4].decode()),
        _FIRST_CUDA.get(isa, Version(isa.major + 4, isa.minor)),
        {sys.intern(name.decode()): 0 for name, end in entries if end == b"{"},
    )


def read_constants(data: bytes) -> dict[str, int]:
    """The value that each 32-bit global starts with."""
    return {name.decode(): int(value or 0) for name, value in _CONSTANT.findall(_code(data))}


def kernels_that_write(data: bytes) -> set[str]:
    """Those that may write to global memory. One that an #if or the optimiser emptied does not."""
    _, *parts = _ENTRY.split(_code(data))
    bodies = zip(parts[::3], parts[2::3], strict=True)
    return {name.decode() for name, body in bodies if _GLOBAL_WRITE.search(body)}


def _code(data: bytes) -> bytes:
    return _COMMENT.sub(b" ", _STRING.sub(b" ", data))
