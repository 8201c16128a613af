"""Computing a graph: as a tape or, where it is known, now.

Known nodes are evaluated on demand: by NumPy where it is exact, else by the tape's own kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from foerster.engine import graph
from foerster.engine.compile.assembler import Assembler, in_range
from foerster.engine.compile.plan import ELEMENTWISE
from foerster.engine.graph import Node
from foerster.engine.native.memory import address_of, room_for
from foerster.engine.vm.instructions import Instruction, Op
from foerster.engine.vm.interpreter import interpreter
from foerster.engine.vm.machine import Machine, Tape, new_clock


@graph.building()
def lower(source: Node, output: Node) -> Tape:
    """The tape that computes `output` from the placeholder `source`."""
    return Assembler(value).tape(source, output)


def _segment(node: Node, x: np.ndarray) -> np.ndarray:
    flat = x.ravel() if x.flags.c_contiguous else x.flat  # never a copy of the whole
    return flat[node.attr : node.attr + node.size]


def _take(node: Node, x: np.ndarray, index: np.ndarray) -> np.ndarray | None:
    rows = x.reshape(-1, node.attr) if x.size else x
    valid = x.size and in_range(index, len(rows))
    return rows[index.astype(np.intp)] if valid else None


_EXACT_UFUNCS = (
    "add", "subtract", "multiply", "divide", "negative", "square", "reciprocal", "absolute",
    "sqrt", "maximum", "minimum", "less", "less_equal", "equal", "not_equal", "floor", "where",
)  # fmt: skip
_MOVES: dict[str, Callable[..., Any]] = {
    "reshape": lambda node, x: x,
    "transpose": lambda node, x: x.T,
    "segment": _segment,
    "pack": lambda node, *pieces: np.concatenate([piece.ravel() for piece in pieces]),
    "broadcast": lambda node, x: np.broadcast_to(
        x.reshape(node.attr[0], 1, node.attr[2]), node.attr
    ),
    "take": _take,
    "data": lambda node: node.attr.numbers(),
}


def _run_one(node: Node, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """One operation, on the tape."""
    source = graph.placeholder((sum(array.size for array in arrays),))
    args = tuple(graph.split(source, [array.shape for array in arrays]))
    machine = Machine(lower(source, Node(node.op, args, node.shape, node.attr)))
    np.concatenate([array.ravel() for array in arrays], out=machine.input)
    return machine.run().copy()


def _run_elementwise(op: str, size: int, arrays: Sequence[np.ndarray]) -> np.ndarray:
    room = room_for(size)
    arena = np.zeros((len(arrays) + 1, room))
    for row, array in zip(arena[1:], arrays):
        row[:size] = array.ravel()
    places = [address_of(arena) + 8 * room * min(row, len(arrays)) for row in range(4)]
    code = np.array([(Op[op], *places, size, -1, -1, -1), Instruction(Op.stop)], np.int64)
    clock = new_clock(code)
    interpreter().ctypes(address_of(code), address_of(clock))
    return arena[0, :size].copy()


@lru_cache(maxsize=1024)
def _run_on_numbers(op: str, *numbers: float) -> np.ndarray:
    return _run_elementwise(op, 1, [np.array(number) for number in numbers])


def _evaluate(node: Node, arrays: list[np.ndarray]) -> np.ndarray:
    if node.op in _EXACT_UFUNCS:
        return np.asarray(getattr(np, node.op)(*arrays), np.float64)
    if node.op in ELEMENTWISE:
        if node.size == 1:
            return _run_on_numbers(node.op, *[array.item() for array in arrays])
        return _run_elementwise(node.op, node.size, arrays)
    moved = _MOVES[node.op](node, *arrays) if node.op in _MOVES else None
    return _run_one(node, arrays) if moved is None else moved


def value(node: Node) -> np.ndarray:
    """The value of a known node."""
    if node.cached is None:
        assert node.known
        with np.errstate(all="ignore"):
            for part in graph.order([node], lambda part: part.cached is not None):
                if part.cached is None:
                    found = _evaluate(part, [arg.cached for arg in part.args])
                    part.cached = found if found.shape == part.shape else found.reshape(part.shape)
    return node.cached
