"""A stand-in for cuBLAS, on host memory. It enforces cuBLAS's rules on pitches and types."""

import ctypes

import numpy as np

from evoformer.runtime import abi

HANDLE = 0xB1A5
INVALID_VALUE, NOT_SUPPORTED = 7, 15

_BFLOAT16 = 14  # NumPy has none, so its bits stand for it
_DTYPES = {0: np.dtype("float32"), 2: np.dtype("float16"), _BFLOAT16: np.dtype("uint16")}
_Int, _Long, _Address = ctypes.c_int, ctypes.c_longlong, ctypes.c_void_p
_START = _Address, *[_Int] * 5  # the handle, two transpositions and three sizes
_MATRIX = _Address, _Int, _Int  # and its type and pitch
_SetMathMode = ctypes.CFUNCTYPE(_Int, _Address, _Int)
_Gemm = ctypes.CFUNCTYPE(_Int, *_START, _Address, *_MATRIX * 2, _Address, *_MATRIX, _Int, _Int)
_BatchedGemm = ctypes.CFUNCTYPE(
    _Int, *_START, _Address, *(*_MATRIX, _Long) * 2, _Address, *_MATRIX, _Long, _Int, _Int, _Int
)


def terms_summed(count):
    """Tests put a cuBLAS that drops terms in its place."""
    return count


class Blas:
    """With no `before`, it computes nothing. Otherwise that is called ahead of each product."""

    def __init__(self, is_ampere_or_later=True, before=None):
        self.is_ampere_or_later, self._before = is_ampere_or_later, before
        self.modes, self.status, self.crash = [], 0, None
        self._callbacks = (
            _SetMathMode(lambda handle, mode: self.modes.append(mode) or 0),
            _Gemm(lambda *a: self._answer(*a[:10], 0, *a[10:13], 0, *a[13:17], 0, 1, *a[17:])),
            _BatchedGemm(self._answer),
        )
        self.table = abi.Blas(*(ctypes.cast(f, _Address) for f in self._callbacks))

    def find(self, ordinal):
        """In the place of placement.blas."""
        return ctypes.addressof(self.table), HANDLE

    def _answer(self, *arguments):
        try:
            return self.status or self._multiply(*arguments)
        except BaseException as crash:  # none can cross the launcher's frames
            self.crash = crash
            return INVALID_VALUE

    def _multiply(self, handle, transposes_a, transposes_b, m, n, k, alpha, *rest):
        a, b, beta, c, (batch, compute_type, algorithm) = (
            rest[:4],
            rest[4:8],
            rest[8],
            rest[9:13],
            rest[13:],
        )
        assert (handle, compute_type, algorithm) == (HANDLE, 68, -1)
        shapes = (k, m) if transposes_a else (m, k), (n, k) if transposes_b else (k, n), (m, n)
        if any(pitch < rows for (_, _, pitch, _), (rows, _) in zip((a, b, c), shapes, strict=True)):
            return INVALID_VALUE
        is_narrow = a[1] == _BFLOAT16 and not self.is_ampere_or_later
        if a[1] != b[1] or c[1] not in (a[1], 0) or (is_narrow and (batch > 1 or c[1] != a[1])):
            return NOT_SUPPORTED
        if self._before is None:
            return 0
        self._before()
        result_kind = c[1]
        a, b, c = (
            _by_columns(*x, batch, *shape) for x, shape in zip((a, b, c), shapes, strict=True)
        )
        a = _widened(a.swapaxes(1, 2) if transposes_a else a)
        b = _widened(b.swapaxes(1, 2) if transposes_b else b)
        alpha, beta = (ctypes.c_float.from_address(at).value for at in (alpha, beta))
        count = terms_summed(k)
        with np.errstate(all="ignore"):
            total = alpha * a[..., :count] @ b[:, :count]
            total = total + beta * _widened(c) if beta else total
            c[...] = _as_bfloat16(total) if result_kind == _BFLOAT16 else total
        return 0


def _by_columns(address, kind, pitch, step, batch, rows, columns):
    dtype, span = _DTYPES[kind], (batch - 1) * step + (columns - 1) * pitch + rows
    memory = (ctypes.c_char * (span * dtype.itemsize)).from_address(address)
    strides = [elements * dtype.itemsize for elements in (step, 1, pitch)]
    return np.ndarray((batch, rows, columns), dtype, memory, strides=strides)


def _widened(matrices):
    if matrices.dtype == _DTYPES[_BFLOAT16]:
        return (matrices.astype(np.uint32) << 16).view(np.float32)
    return matrices.astype(np.float32)


def _as_bfloat16(values):
    """To the nearest, and to even on a tie."""
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
