"""A stand-in for libcuda.so.1: a library whose functions forward to a Python object.

It enforces the driver's rules on contexts, modules and launch limits, and records what it is asked.
"""

import ctypes
import enum
import functools
import inspect
import itertools
import json
import struct
import threading
from collections import namedtuple
from dataclasses import dataclass, field

from evoformer.archs.targets import Target
from tests.standin.compiler import compile_cached

SONAME = "libcuda.so.1"
DEFAULT_SHARED_BYTES = 48 << 10

Gpu = namedtuple("Gpu", "name capability shared_bytes multiprocessors")

P100 = Gpu("Tesla P100-PCIE-16GB", (6, 0), 48 << 10, 56)
V100 = Gpu("Tesla V100-SXM2-32GB", (7, 0), 96 << 10, 80)
T4 = Gpu("Tesla T4", (7, 5), 64 << 10, 40)
A100 = Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 163 << 10, 108)
A10 = Gpu("NVIDIA A10", (8, 6), 99 << 10, 72)
H100 = Gpu("NVIDIA H100 80GB HBM3", (9, 0), 227 << 10, 132)

# Kinds of context. A green one shares the primary one's modules, and a separate one does not.
PRIMARY, GREEN, SEPARATE = 0xC000, 0xD000, 0xE000

# By CUtensorMapDataType and CUtensorMapSwizzle.
_MAP_ELEMENT_BYTES = {0: 1, 1: 2, 2: 4, 3: 4, 6: 2, 7: 4, 9: 2}
_SWIZZLE_BYTES = {1: 32, 2: 64, 3: 128}


class Result(enum.IntEnum):
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    STUB_LIBRARY = 34
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    UNSUPPORTED_PTX_VERSION = 222
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    ILLEGAL_ADDRESS = 700
    LAUNCH_OUT_OF_RESOURCES = 701
    SYSTEM_DRIVER_MISMATCH = 803
    STREAM_CAPTURE_UNSUPPORTED = 900
    UNKNOWN = 999


class Refusal(Exception):
    pass


@dataclass
class Function:
    name: str
    module: "LoadedModule"
    shared_limit: int = DEFAULT_SHARED_BYTES


@dataclass
class LoadedModule:
    ordinal: int
    target: str
    family: str
    unit: str
    kernels: list = field(repr=False)


Launch = namedtuple("Launch", "function blocks threads shared_bytes stream context")


class _ThreadState(threading.local):
    context = 0
    capture_mode = 0  # global


def image(target, family, unit, kernels):
    """What this driver loads in place of a cubin or PTX."""
    fields = {"target": target, "family": family, "unit": unit, "kernels": kernels}
    return json.dumps(fields).encode()


def context_of(ordinal, kind=PRIMARY):
    return kind + ordinal


def _store(kind, address, value):
    kind.from_address(address).value = value


def _require(condition, result):
    if not condition:
        raise Refusal(result)


Int, Unsigned, Address, Text = ctypes.c_int, ctypes.c_uint, ctypes.c_void_p, ctypes.c_char_p
_C_TYPES = {Int: "int", Unsigned: "unsigned", Address: "void*", Text: "const char*"}


class Driver:
    """The annotations of each `cu` method are its C signature."""

    def __init__(self, gpus, version=12090):
        self.gpus = gpus
        self.version = version
        self.thread = _ThreadState()
        self.calls = []  # the name of each function called
        self.modules = {}  # those now loaded, by handle
        self.launches = []
        self.early_launches = []
        self.failures = {}  # function name -> the Result it is to return
        self.capturing = False  # whether some stream is being captured, in global mode
        self.execute = None  # called with each Launch and the address of its argument
        self._crash = None
        self._initialized = False
        self._functions = {}
        self._handles = itertools.count(0x10000)
        self._kept = []

    def attach(self, path):
        """Loads the forwarding library at `path`, and answers its calls."""
        library = ctypes.CDLL(str(path))
        for name, types in _signatures().items():
            callback = ctypes.CFUNCTYPE(Int, *types)(functools.partial(self._answer, name))
            self._kept.append(callback)
            Address.in_dll(library, f"answer_{name}").value = ctypes.cast(callback, Address).value

    def raise_crash(self):
        """Raises any exception that was held back, since none can cross the launcher's frames."""
        crash, self._crash = self._crash, None
        if crash:
            raise crash

    def _answer(self, name, *arguments):
        self.calls.append(name)
        try:
            _require(name not in self.failures, self.failures.get(name))
            if name not in ("cuInit", "cuDriverGetVersion", "cuGetErrorName"):
                _require(self._initialized, Result.NOT_INITIALIZED)
            getattr(self, name)(*arguments)
        except Refusal as refusal:
            return refusal.args[0]
        except BaseException as crash:
            self._crash = self._crash or crash
            return Result.UNKNOWN
        return 0

    def _gpu(self, ordinal):
        _require(0 <= ordinal < len(self.gpus), Result.INVALID_DEVICE)
        return self.gpus[ordinal]

    def _current_ordinal(self):
        _require(self.thread.context, Result.INVALID_CONTEXT)
        return self.thread.context % 0x1000

    def _publish(self, table, address, value):
        handle = next(self._handles)
        table[handle] = value
        _store(Address, address, handle)

    def cuInit(self, flags: Unsigned):
        _require(self.gpus, Result.NO_DEVICE)
        self._initialized = True

    def cuDriverGetVersion(self, version: Address):
        _store(Int, version, self.version)

    def cuGetErrorName(self, result: Int, name: Address):
        self._kept.append(ctypes.create_string_buffer(f"CUDA_ERROR_{Result(result).name}".encode()))
        _store(Address, name, ctypes.addressof(self._kept[-1]))

    def cuDeviceGetCount(self, count: Address):
        _store(Int, count, len(self.gpus))

    def cuDeviceGet(self, device: Address, ordinal: Int):
        self._gpu(ordinal)
        _store(Int, device, ordinal)

    def cuDeviceGetName(self, name: Address, room: Int, device: Int):
        text = self._gpu(device).name.encode()[: room - 1]
        ctypes.memmove(name, text + b"\0", len(text) + 1)

    def cuDeviceGetAttribute(self, value: Address, attribute: Int, device: Int):
        gpu = self._gpu(device)
        major, minor = gpu.capability
        values = {16: gpu.multiprocessors, 75: major, 76: minor, 97: gpu.shared_bytes}
        _store(Int, value, values[attribute])

    def cuDevicePrimaryCtxRetain(self, context: Address, device: Int):
        self._gpu(device)
        _store(Address, context, context_of(device))

    def cuCtxGetCurrent(self, context: Address):
        _store(Address, context, self.thread.context)

    def cuCtxSetCurrent(self, context: Address):
        self.thread.context = context or 0

    def cuCtxGetDevice(self, device: Address):
        _store(Int, device, self._current_ordinal())

    def cuThreadExchangeStreamCaptureMode(self, mode: Address):
        slot = Int.from_address(mode)
        slot.value, self.thread.capture_mode = self.thread.capture_mode, slot.value

    def cuModuleLoadDataEx(
        self, module: Address, text: Text, count: Unsigned, options: Address, values: Address
    ):
        ordinal = self._current_ordinal()
        assert self.thread.context == context_of(ordinal), "only primary contexts take modules"
        relaxed = self.thread.capture_mode == 2
        _require(relaxed or not self.capturing, Result.STREAM_CAPTURE_UNSUPPORTED)
        try:
            loaded = LoadedModule(ordinal, **json.loads(text))
        except ValueError:
            raise Refusal(Result.INVALID_IMAGE) from None
        target, gpu = Target.from_name(loaded.target), self.gpus[ordinal].capability
        same_major = target.is_ptx or target.capability[0] == gpu[0]
        _require(same_major and target.capability <= gpu, Result.NO_BINARY_FOR_GPU)
        self._publish(self.modules, module, loaded)

    def cuModuleGetFunction(self, function: Address, module: Address, name: Text):
        _require(module in self.modules, Result.INVALID_HANDLE)
        _require(name.decode() in self.modules[module].kernels, Result.NOT_FOUND)
        self._publish(self._functions, function, Function(name.decode(), self.modules[module]))

    def cuFuncSetAttribute(self, handle: Address, attribute: Int, value: Int):
        _require(handle in self._functions, Result.INVALID_HANDLE)
        function = self._functions[handle]
        if attribute == 8:  # the limit on dynamic shared memory; the others are hints
            _require(value <= self.gpus[function.module.ordinal].shared_bytes, Result.INVALID_VALUE)
            function.shared_limit = value

    def cuTensorMapEncodeTiled(
        self, tensor_map: Address, element: Int, rank: Unsigned, data: Address,
        sizes_at: Address, strides_at: Address, box_at: Address, steps_at: Address,
        interleave: Int, swizzle: Int, promotion: Int, fill: Int,
    ):  # fmt: skip
        """Checks the arguments and writes nothing, since no emulated kernel reads a map."""
        assert interleave == 0, "the stand-in takes no interleaved layout"
        self._current_ordinal()
        _require(1 <= rank <= 5, Result.INVALID_VALUE)
        sizes = (ctypes.c_uint64 * rank).from_address(sizes_at)
        strides = (ctypes.c_uint64 * (rank - 1)).from_address(strides_at)
        box, steps = ((Unsigned * rank).from_address(at) for at in (box_at, steps_at))
        line_bytes = box[0] * _MAP_ELEMENT_BYTES[element]
        rules = (
            tensor_map % 64 == 0 and data % 16 == 0,
            all(0 < size <= 2**32 for size in sizes),
            all(stride % 16 == 0 and stride < 2**40 for stride in strides),
            all(0 < side <= 256 for side in box) and all(0 < step <= 8 for step in steps),
            line_bytes % 16 == 0 and line_bytes <= _SWIZZLE_BYTES.get(swizzle, line_bytes),
        )
        _require(all(rules), Result.INVALID_VALUE)

    def cuLaunchKernelEx(
        self, config: Address, handle: Address, arguments: Address, extra: Address
    ):
        layout = struct.Struct("7IPPI")
        *shape, stream, attributes, count = layout.unpack(ctypes.string_at(config, layout.size))
        blocks, grid_y, grid_z, threads, block_y, block_z, shared_bytes = shape
        assert grid_y == grid_z == block_y == block_z == 1, "the stand-in takes 1-D launches only"
        _require(handle in self._functions, Result.INVALID_HANDLE)
        function = self._functions[handle]
        _require(function.module.ordinal == self._current_ordinal(), Result.INVALID_HANDLE)
        _require(self.thread.context < SEPARATE, Result.INVALID_HANDLE)
        _require(0 < blocks < 2**31 and 0 < threads <= 1024, Result.INVALID_VALUE)
        _require(shared_bytes <= function.shared_limit, Result.INVALID_VALUE)
        launch = Launch(function, blocks, threads, shared_bytes, stream or 0, self.thread.context)
        self.launches.append(launch)
        if count:
            # The one attribute in use: programmatic stream serialisation, switched on.
            assert (count, struct.unpack("i4xi", ctypes.string_at(attributes, 12))) == (1, (6, 1))
            self.early_launches.append(launch)
        if self.execute:
            self.execute(launch, Address.from_address(arguments).value)


@functools.cache
def forwarding_library(without=()):
    """The library that Driver.attach takes. An old driver is `without` some functions."""
    lines = []
    for name, types in _signatures().items():
        parameters = ", ".join(f"{_C_TYPES[kind]} a{i}" for i, kind in enumerate(types))
        arguments = ", ".join(f"a{i}" for i in range(len(types)))
        lines.append(f"int (*answer_{name})({parameters});")
        if name not in without:
            lines.append(f"int {name}({parameters}) {{ return answer_{name}({arguments}); }}")
    source = "\n".join(['extern "C" {', *lines, "}"])
    return compile_cached(SONAME, source, ["-shared", f"-Wl,-soname,{SONAME}"])


def _signatures():
    return {
        name: list(inspect.get_annotations(method).values())
        for name, method in vars(Driver).items()
        if name.startswith("cu")
    }
