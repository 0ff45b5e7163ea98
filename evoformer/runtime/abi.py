"""The ctypes mirror of csrc/include/evoformer.h, which documents each field."""

import ctypes
import enum
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from evoformer.archs.families import Feature

WORKSPACE_ALIGNMENT = 128
KERNEL_SLOTS = 8


class Status(enum.IntEnum):
    OK = 0
    NO_DRIVER = 1
    DRIVER_ERROR = 2
    BAD_MODULE = 3
    BAD_PROBLEM = 4


class Type(enum.IntEnum):
    ABSENT = 0
    F16 = 1
    BF16 = 2
    F32 = 3
    F64 = 4
    BOOL = 5
    I32 = 6

    @property
    def bytes(self) -> int:
        return (0, 2, 2, 4, 8, 1, 4)[self]


class Flag(enum.IntFlag):
    BACKWARD = 1
    ALIGNED = 2
    ALLOW_TF32 = 4
    DETERMINISTIC = 8


class Stream(enum.IntEnum):
    REHEARSAL = -1


class Error(ctypes.Structure):
    _fields_ = (("driver_code", ctypes.c_int32), ("message", ctypes.c_char * 508))


class Unit(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_uint64 * 8),)


class Kernel(ctypes.Structure):
    _fields_ = (
        ("unit", ctypes.c_char * 48),
        ("name", ctypes.c_char * 92),
        ("shared_bytes", ctypes.c_int32),
    )


class Plan(ctypes.Structure):
    _fields_ = (
        ("workspace_bytes", ctypes.c_int64),
        ("kernels", Kernel * KERNEL_SLOTS),
        ("opaque", ctypes.c_uint64 * 256),
    )


class Call(ctypes.Structure):
    """The addresses of the op's operands follow."""

    _fields_ = tuple((name, ctypes.c_void_p) for name in ("plan", "stream", "workspace"))


class Device(ctypes.Structure):
    _fields_ = (("major", ctypes.c_int32), ("minor", ctypes.c_int32), ("name", ctypes.c_char * 120))


class Fact(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("value", ctypes.c_int64))


ENUMS: tuple[type[enum.Enum], ...] = Status, Type, Flag, Stream, Feature
STRUCTURES = Error, Unit, Kernel, Plan, Call, Device


class Extent(NamedTuple):
    """The memory that a pass may touch, from an operand's address on."""

    bytes: int
    is_result: bool
    is_dense: bool = True  # all of it belongs to the operand


class OpProblem(ctypes.Structure):
    """Everything about a call but its addresses. Each op has a subclass, named Problem."""

    op: ClassVar[str]
    operands: ClassVar[tuple[str, ...]]  # the fields of its C++ struct Operands
    enums: ClassVar[tuple[type[enum.Enum], ...]] = ()  # the op's own constants

    def extent(self, operand: str) -> Extent:
        """The emulator holds the kernels to this."""
        raise NotImplementedError


def shared_facts() -> dict[str, int]:
    """What this mirror takes for granted, to compare with the launcher's own list."""
    return _facts(ENUMS, STRUCTURES)


def op_facts(problem: type[OpProblem]) -> dict[str, int]:
    fields = [(name, ctypes.c_void_p) for name in problem.operands]
    operands = type("Operands", (ctypes.Structure,), {"_fields_": fields})
    return _facts(problem.enums, [problem, operands])


def _facts(
    enums: Iterable[type[enum.Enum]], structures: Iterable[type[ctypes.Structure]]
) -> dict[str, int]:
    members = (named for kind in enums for named in kind.__members__.items())
    found = {f"EVO_{name}": int(member.value) for name, member in members}
    for structure in structures:
        name = structure.__name__
        found[f"sizeof({name})"] = ctypes.sizeof(structure)
        for field, kind, *_ in structure._fields_:
            found[f"offsetof({name}, {field})"] = getattr(structure, field).offset
            found[f"sizeof({name}::{field})"] = getattr(structure, field).size
            if issubclass(kind, ctypes.Structure):
                found |= _facts((), [kind])
    return found
