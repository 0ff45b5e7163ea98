"""The ctypes mirror of csrc/include/evoformer.h, which documents each field."""

import ctypes
import enum
from collections.abc import Iterable
from typing import Any, ClassVar

from evoformer.archs.families import Feature

KERNEL_SLOTS = 8


class Status(enum.IntEnum):
    OK = 0
    NO_DRIVER = 1
    DRIVER_ERROR = 2
    BAD_MODULE = 3
    BAD_PROBLEM = 4
    BLAS_ERROR = 5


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
    _fields_ = (
        ("driver_code", ctypes.c_int32),
        ("step", ctypes.c_int32),
        ("message", ctypes.c_char * 504),
    )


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


class Operand(ctypes.Structure):
    _fields_ = (("index", ctypes.c_int64), ("offset", ctypes.c_int64))


class Step(ctypes.Structure):
    _fields_ = (("plan", ctypes.c_void_p), ("operands", ctypes.c_void_p))


class Blas(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in ("set_math_mode", "gemm", "batched_gemm"))


class Call(ctypes.Structure):
    """The addresses that the steps' operands index follow."""

    _fields_ = tuple((name, ctypes.c_void_p) for name in ("steps", "stream", "blas", "blas_handle"))


class Device(ctypes.Structure):
    _fields_ = (("major", ctypes.c_int32), ("minor", ctypes.c_int32), ("name", ctypes.c_char * 120))


class Fact(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("value", ctypes.c_int64))


ENUMS: tuple[type[enum.Enum], ...] = Status, Type, Flag, Stream, Feature
STRUCTURES = Error, Unit, Kernel, Plan, Operand, Step, Blas, Call, Device


class StepProblem(ctypes.Structure):
    """Everything about a step but its addresses. Each kind of step has a subclass."""

    step: ClassVar[str]  # as in EVO_DEFINE_STEP
    operands: ClassVar[tuple[str, ...]]  # as in EVO_OPERANDS
    enums: ClassVar[tuple[type[enum.Enum], ...]] = ()  # its own constants


def shared_facts() -> dict[str, int]:
    """What this mirror takes for granted, to compare with the launcher's own list."""
    found = _constants(ENUMS)
    for structure in STRUCTURES:
        found |= _layout(structure.__name__, structure)
    return found


def step_facts(problem: type[StepProblem]) -> dict[str, int]:
    size = len(problem.operands) * ctypes.sizeof(ctypes.c_void_p)
    operands = {f"Operands({', '.join(problem.operands)})": size}
    return _constants(problem.enums) | _layout("Problem", problem) | operands


def _constants(enums: Iterable[type[enum.Enum]]) -> dict[str, int]:
    members = (named for kind in enums for named in kind.__members__.items())
    return {f"EVO_{name}": int(member.value) for name, member in members}


def _layout(name: str, structure: type[ctypes.Structure]) -> dict[str, int]:
    found = {f"sizeof({name})": ctypes.sizeof(structure)}
    for field, kind, *_ in structure._fields_:
        found[f"offsetof({name}, {field})"] = getattr(structure, field).offset
        found[f"sizeof({name}::{field})"] = getattr(structure, field).size
        element: Any = kind._type_ if issubclass(kind, ctypes.Array) else kind
        if issubclass(element, ctypes.Structure):
            found |= _layout(element.__name__, element)
    return found
