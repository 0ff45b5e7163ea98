"""Reads the device code in a library, an executable or an object file."""

from bisect import bisect_left
from collections.abc import Iterator

from evoformer._binary import elf
from evoformer._binary.limits import MAX_NAME_BYTES, Unreadable
from evoformer._binary.sources import Source
from evoformer.audit.inventory import Binary, Fatbin, kernels_of
from evoformer.audit.reader.fatbin import read_fatbins

_CHUNK = 4 << 20


def read_host(file: elf.Elf, binary: Binary) -> None:
    """Fills in `binary`. Raises Unreadable only if the file as a whole cannot be read."""
    linked = file.starting_with(b".nv_fatbin\0")
    # Relocatable code is still in a library once it has been linked, but is not what loads.
    sections = linked or file.starting_with(b"__nv_relfatbin\0")
    for section in sections:
        try:
            for fatbin in read_fatbins(section):
                binary.fatbins.append(fatbin)
        except Unreadable as fault:
            binary.faults.append(str(fault))
    if linked and _registers_its_kernels(file):
        binary.unregistered = _unregistered(file, binary.fatbins)


def _unregistered(file: elf.Elf, fatbins: list[Fatbin]) -> frozenset[str]:
    """The host names exactly the kernels of one slice: that of the last -gencode.

    So only a fatbin whose slices differ can have the fault. If no slice has all its names in the
    host, the fatbin is loaded through the driver API, where names are made at run time.
    """
    uneven = [
        fatbin
        for fatbin in fatbins
        if any(image.kernels.keys() != fatbin[0].kernels.keys() for image in fatbin)
    ]
    if not uneven:
        return frozenset()
    absent = _absent_from(file.starting_with(b".rodata", b".lrodata"), kernels_of(uneven))
    registered_by_nvcc = [
        fatbin
        for fatbin in uneven
        if any(not image.fault and absent.isdisjoint(image.kernels) for image in fatbin)
    ]
    return absent & kernels_of(registered_by_nvcc)


def _registers_its_kernels(file: elf.Elf) -> bool:
    """Whether nvcc wrote start-up code here that must name each kernel to the CUDA runtime."""
    if not file.starting_with(b".nvFatBinSegment\0"):
        return False
    if file.header.kind != elf.OBJECT_FILE:
        return True
    # The output of `nvcc -dlink` holds kernels that other object files register.
    tables = file.starting_with(b".strtab\0")
    return not any(b"__cudaRegisterLinkedBinary" in table.whole() for table in tables)


def _absent_from(sections: list[Source], names: set[str]) -> frozenset[str]:
    missing = {name.encode("latin-1") for name in names}
    shortest = min(map(len, missing), default=0)
    endings = {name[len(name) - shortest :] for name in missing}
    for strings in _strings(sections):
        missing.difference_update(strings)
        # A name can also be the tail of a longer string, or follow other data with no NUL between.
        longer = (string for string in strings if len(string) > shortest)
        if tails := sorted({s[::-1] for s in longer if s[len(s) - shortest :] in endings}):
            missing = {name for name in missing if not _starts_any(name[::-1], tails)}
        if not missing:
            break
    return frozenset(name.decode("latin-1") for name in missing)


def _starts_any(prefix: bytes, ordered: list[bytes]) -> bool:
    index = bisect_left(ordered, prefix)
    return index < len(ordered) and ordered[index].startswith(prefix)


def _strings(sections: list[Source]) -> Iterator[list[bytes]]:
    """NUL-terminated strings, a chunk at a time, since read-only data can take gigabytes."""
    strings: list[bytes] = []
    for section in sections:
        unfinished = b""
        for offset in range(0, section.size, _CHUNK):
            chunk = section.read(offset, min(_CHUNK, section.size - offset))
            strings += (unfinished[-MAX_NAME_BYTES:] + chunk).split(b"\0")
            unfinished = strings.pop()
            if len(chunk) == _CHUNK:
                yield strings
                strings = []
    yield strings
