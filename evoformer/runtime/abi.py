"""The ctypes mirror of csrc/include/evoformer.h, which documents each field."""

import ctypes
import enum
import struct


class Status(enum.IntEnum):
    OK = 0
    NO_DRIVER = 1
    DRIVER_ERROR = 2
    BAD_MODULE = 3
    BAD_PROBLEM = 4


class Family(enum.IntEnum):
    GENERIC = 0
    SM70 = 1
    SM75 = 2
    SM80 = 3
    SM90 = 4


class Type(enum.IntEnum):
    ABSENT = 0
    F16 = 1
    BF16 = 2
    F32 = 3
    F64 = 4
    BOOL = 5
    LENGTHS = 6


class Flag(enum.IntFlag):
    BACKWARD = 1
    ALIGNED = 2
    BIAS_PER_ROW = 4
    ALLOW_TF32 = 8
    DETERMINISTIC = 16
    EXACT_MAXIMUM = 32


class Error(ctypes.Structure):
    _fields_ = (("driver_code", ctypes.c_int32), ("message", ctypes.c_char * 508))


class Strides(ctypes.Structure):
    """In elements; 0 broadcasts."""

    _fields_ = tuple((axis, ctypes.c_int64) for axis in ("batch", "row", "head", "token", "last"))


class Problem(ctypes.Structure):
    """Everything about a call but its addresses."""

    _fields_ = (
        ("batch", ctypes.c_int64),
        ("rows", ctypes.c_int64),
        ("heads", ctypes.c_int64),
        ("queries", ctypes.c_int64),
        ("keys", ctypes.c_int64),
        ("width", ctypes.c_int64),
        ("type", ctypes.c_int32),
        ("mask_type", ctypes.c_int32),
        ("bias_type", ctypes.c_int32),
        ("dbias_type", ctypes.c_int32),
        ("flags", ctypes.c_int32),
        ("scale", ctypes.c_float),
        *((name, Strides) for name in ("q", "k", "v", "out", "mask", "bias")),
        *((name, Strides) for name in ("dout", "dq", "dk", "dv", "dbias")),
    )


class Plan(ctypes.Structure):
    _fields_ = (("unit", ctypes.c_char * 32), ("workspace_bytes", ctypes.c_int64))


class Unit(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_uint64 * 16),)


class Device(ctypes.Structure):
    _fields_ = (("major", ctypes.c_int32), ("minor", ctypes.c_int32), ("name", ctypes.c_char * 120))


class Fact(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("value", ctypes.c_int64))


CALL_FIELDS = (
    *("problem", "staging", "unit", "stream", "workspace"),
    *("q", "k", "v", "mask", "bias", "out", "statistics"),
    *("dout", "dq", "dk", "dv", "dbias", "dmask"),
)

# evo_call. One pack is several times cheaper than filling a ctypes structure.
CALL = struct.Struct(f"{len(CALL_FIELDS)}P")


class Call(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in CALL_FIELDS)


ENUMS = Status, Family, Type, Flag
STRUCTURES = Error, Strides, Problem, Plan, Unit, Device, Call


def facts() -> dict[str, int]:
    """What this mirror takes for granted, by the C expression that gives each value."""
    found = {f"EVO_{member.name}": int(member) for kind in ENUMS for member in kind}
    for structure in STRUCTURES:
        name = f"evo_{structure.__name__.lower()}"
        found[f"sizeof({name})"] = ctypes.sizeof(structure)
        for field, *_ in structure._fields_:
            found[f"offsetof({name}, {field})"] = getattr(structure, field).offset
            found[f"sizeof({name}::{field})"] = getattr(structure, field).size
    return found
