"""Writes ELF files, fatbins and archives byte by byte, independently of the reader."""

import io
import struct
import zipfile

import lz4.block
import zstandard

from evoformer.archs.targets import Target

X86, ARM = 62, 183


def elf(sections, machine=X86, kind=3, flags=0, version=1, abi=0):
    """Each section is (name, data) or (name, data, type, link). The names' table is section 1."""
    sections = [(*section, 1, 0)[:4] for section in sections]
    names = [b"", b".shstrtab", *(section[0] for section in sections)]
    sections.insert(0, (b".shstrtab", b"\0".join(names) + b"\0", 3, 0))
    body, table, name_at = bytes(64), bytes(64), 1
    for name, data, section_type, link in sections:
        body += bytes(-len(body) % (1 if section_type == 3 else 8))
        fields = name_at, section_type, 0, 0, len(body), len(data), link, 0, 1, 0
        table += struct.pack("<IIQQQQIIQQ", *fields)
        body += data
        name_at += len(name) + 1
    identity = b"\x7fELF\2\1\1\0" + bytes([abi])
    fields = kind, machine, version, 0, 0, len(body), flags, 64, 0, 0, 64, len(sections) + 1, 1
    return struct.pack("<16sHHIQQQIHHHHHH", identity, *fields) + body[64:] + table


def cubin(name, kernels, strings_first=b""):
    """As CUDA 12.4 writes it. `kernels` lists names, or maps them to sizes."""
    target = Target.from_name(name)
    sizes = kernels if isinstance(kernels, dict) else dict.fromkeys(kernels, 4096)
    strings, symbols, code = strings_first + b"\0.shstrtab\0.strtab\0.symtab\0", bytes(24), []
    for kernel, size in sizes.items():
        symbols += struct.pack("<IBBHQQ", len(strings), 0x12, 0x10, 5 + len(code), 0, size)
        strings += kernel.encode() + b"\0"
        code.append((b".text." + kernel.encode(), b"\1\0\0" * (size // 3)))
        code.append((b".nv.constant0." + kernel.encode(), bytes(16)))
    tables = (
        (b".strtab", strings, 3, 0),
        (b".symtab", symbols, 2, 2),
        (b".debug_frame", b"\xff" * 24),
    )
    flags = _number(target) | (0x800 if target.suffix == "a" else 0)
    return elf([*tables, *code], machine=190, kind=2, flags=flags, version=124, abi=7)


def ptx(name, kernels, isa="8.4"):
    target = name.replace("compute", "sm")
    entries = [f".visible .entry {kernel}(\n.param .u64 p\n)\n{{\nret;\n}}" for kernel in kernels]
    return "\n".join(["// made up", f".version {isa}", f".target {target}", *entries, ""]).encode()


def entry(name, kernels=("k",), compression=None, data=None, kind=None, size=None):
    target = Target.from_name(name)
    data = data or (ptx if target.is_ptx else cubin)(name, kernels)
    flags = {"": 0, "a": 0x100000, "f": 0x200000}[target.suffix]
    size = size or len(data)
    if compression == "lz4":
        data, flags = lz4.block.compress(data, store_size=False), flags | 0x2000
    elif compression == "zstd":
        data, flags = zstandard.compress(data), flags | 0x8000
    padded = data + bytes(-len(data) % 8)
    header = bytearray(64)
    kind = kind or (1 if target.is_ptx else 2)
    struct.pack_into("<HHIQI", header, 0, kind, 0x101, 64, len(padded), len(data))
    struct.pack_into("<I", header, 0x1C, _number(target))
    struct.pack_into("<QQQ", header, 0x28, flags, 0, size)
    return bytes(header) + padded


def fatbin(*entries):
    """An entry is its bytes, or a target's name for a slice with the one kernel `k`."""
    body = b"".join(entry(one) if isinstance(one, str) else one for one in entries)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def library(*fatbins, rodata=b"\0k\0j\0", machine=X86):
    sections = [(b".rodata", rodata)]
    if fatbins:
        sections += [(b".nv_fatbin", b"".join(fatbins))]
        sections += [(b".nvFatBinSegment", bytes(24))]
    return elf(sections, machine)


def installed(name, files):
    """A Python distribution's files, as pip leaves them."""
    record = "".join(f"{path},,\n" for path in files).encode()
    files = files | {f"{name}.dist-info/RECORD": record}
    return {f"site-packages/{path}": data for path, data in files.items()}


def torch_files(cuda):
    return {"torch/version.py": f"__version__ = '2.7.1'\ncuda: Optional[str] = {cuda!r}\n".encode()}


def wheel(members, method=zipfile.ZIP_DEFLATED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return stream.getvalue()


def static_library(members):
    parts = [
        b"%-48s%-10d`\n%s" % (name.encode() + b"/", len(data), data + b"\n" * (len(data) % 2))
        for name, data in members.items()
    ]
    return b"".join([b"!<arch>\n", *parts])


def growing(data, step):
    """Yields one buffer as it grows, as a decoder does."""
    buffer = bytearray()
    for offset in range(0, len(data), step):
        buffer += data[offset : offset + step]
        yield buffer


def write_tree(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def _number(target):
    return 10 * target.capability.major + target.capability.minor
