"""Matrices for kernels, cut in turn from one buffer that the caller gives."""

import mmap
from typing import NamedTuple

import numpy as np

from foerster.engine.native.jit import inner
from foerster.engine.native.lanes import WIDTH
from foerster.engine.native.memory import LARGE, Pointer, at, doubles, integers
from foerster.engine.numeric.vectors import fill

_FREE, _END = range(2)


class Matrix(NamedTuple):
    """A matrix whose rows are padded to whole vectors, and their number to a multiple of four."""

    start: Pointer
    rows: int
    columns: int
    stride: int


def matrix_size(rows: int, columns: int) -> int:
    """The most that a matrix takes of a heap."""
    return (rows + 3) * (columns + WIDTH) + 2 * WIDTH


def buffer(size: int) -> np.ndarray:
    """Memory for a heap. A large one is mapped, since the allocator would keep it after its use."""
    return np.empty(size) if size < LARGE else np.frombuffer(mmap.mmap(-1, 8 * size))


@inner
def open_heap(memory: np.ndarray) -> Pointer:
    address = np.int64(memory.ctypes.data)
    heap = integers(address)
    heap[_FREE], heap[_END] = (address + 16 + 63) & -64, address + 8 * len(memory)
    return heap


@inner
def zeros(heap: Pointer, rows: int, columns: int) -> Matrix:
    start, stride = doubles(heap[_FREE]), (columns + WIDTH - 1) & -WIDTH
    size = ((rows + 3) & -4) * stride
    heap[_FREE] += 8 * size
    if heap[_FREE] > heap[_END]:
        raise MemoryError("A kernel's heap is too small.")
    fill(size, start, 0.0)
    return Matrix(start, rows, columns, stride)


@inner
def row(a: Matrix, index: int) -> Pointer:
    return at(a.start, index * a.stride)


@inner
def top(a: Matrix, rows: int) -> Matrix:
    return Matrix(a.start, rows, a.columns, a.stride)


@inner
def lay_out(heap: Pointer, source: Pointer, rows: int, columns: int) -> Matrix:
    """A padded copy of a contiguous array."""
    out = zeros(heap, rows, columns)
    for i in range(rows):
        for j in range(columns):
            row(out, i)[j] = source[i * columns + j]
    return out
