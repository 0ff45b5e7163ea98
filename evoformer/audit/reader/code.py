"""Reads one file that is no archive: a library, an executable, a cubin, a fatbin or PTX."""

import os

from evoformer._binary import elf
from evoformer._binary.cubin import read_cubin
from evoformer._binary.ptx import read_ptx
from evoformer.archs import cpus
from evoformer.audit.inventory import Binary, Inventory
from evoformer.audit.reader import compilers
from evoformer.audit.reader.fatbin import read_fatbins
from evoformer.audit.reader.formats import Format
from evoformer.audit.reader.host import read_host
from evoformer.audit.reader.sources import Source


def read_code(kind: Format, source: Source, binary: Binary, inventory: Inventory) -> None:
    """Fills in `binary`, and adds it to the inventory if it holds any device code."""
    if kind is Format.FATBIN:
        binary.fatbins += read_fatbins(source)
    elif kind is Format.PTX:
        binary.fatbins.append([read_ptx(source.whole())])
    elif (header := elf.read_header(source)).machine == elf.CUDA_MACHINE:
        binary.fatbins.append([read_cubin(source)])
    elif header.is_64_bit_little_endian and header.kind != elf.CORE_DUMP:
        file = elf.Elf(source, header)
        binary.cpu = cpus.BY_ELF_MACHINE.get(header.machine)
        read_host(file, binary)
        if compiler := compilers.find_compiler(file, binary.path, binary.package):
            if os.path.basename(os.path.dirname(binary.path)) != "stubs":  # only for the linker
                inventory.compilers.append(compiler)
        elif use := compilers.find_use(file, binary.path, binary.package):
            inventory.compiler_users.append(use)
    if binary.fatbins or binary.faults:
        inventory.binaries.append(binary)
