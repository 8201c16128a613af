"""The graph of a computation, and the few primitive operations that it is built from.

Every primitive sees its operands as flat, row-major arrays. Those that work along an axis see the
shape (outer, n, inner), so that a trailing batch axis only makes `inner` larger.
"""

from __future__ import annotations

import gc
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

Shape = tuple[int, ...]
MAX_NODES = 5_000_000
MOVES = ("reshape", "segment", "transpose", "broadcast", "pack", "take")  # they only copy elements


@contextmanager
def building() -> Iterator[None]:
    """Hold the garbage collector, whose passes over a growing graph find nothing and take long."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


class Node:
    """An array of doubles. It is `known` if it depends on constants and data alone."""

    __slots__ = ("args", "attr", "cached", "complement", "known", "op", "shape", "size")

    def __init__(self, op: str, args: tuple[Node, ...], shape: Shape, attr: Any = None) -> None:
        self.op, self.args, self.shape, self.attr = op, args, shape, attr
        self.size = math.prod(shape)
        self.cached: Any = None
        self.complement: Node | None = None
        self.known = bool(args)
        for arg in args:
            if not arg.known:
                self.known = False

    def __add__(self, other: Node | float) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Node | float) -> Node:
        return apply("subtract", self, other)

    def __rsub__(self, other: float) -> Node:
        return apply("subtract", other, self)

    def __mul__(self, other: Node | float) -> Node:
        return apply("multiply", self, other)

    def __truediv__(self, other: Node | float) -> Node:
        return apply("divide", self, other)

    def __neg__(self) -> Node:
        return apply("negative", self)

    __radd__, __rmul__ = __add__, __mul__


def with_value(op: str, value: np.ndarray, args: tuple[Node, ...] = (), attr: Any = None) -> Node:
    node = Node(op, args, value.shape, attr)
    node.cached, node.known = value, True
    return node


@lru_cache(maxsize=4096)
def _new_literal(number: float) -> Node:
    return with_value("literal", np.array(number), attr=number)


ZERO, ONE = _new_literal(0.0), _new_literal(1.0)


def _literal(number: float) -> Node:
    return ZERO if number == 0 else ONE if number == 1 else _new_literal(number)


def constant(value: Any) -> Node:
    """A copy of `value`. A single number is a "literal", whose `attr` is that number."""
    if isinstance(value, (float, int)):
        return _literal(float(value))
    array = np.array(value, dtype=np.float64, order="C")
    return with_value("constant", array) if array.ndim else _literal(float(array))


def placeholder(shape: Shape, column: Node | None = None) -> Node:
    """An input, which may stand for each row of `column` in turn."""
    return Node("input", (), shape, column)


def column_of(node: Node) -> Node:
    """All the rows that a placeholder stands for. Any other node stands for itself."""
    return column_of(node.attr) if node.op == "input" and node.attr else node


def noise(kind: str, shape: Shape) -> Node:
    """Independent "uniform" or "normal" numbers, drawn afresh at each run of a tape."""
    return Node(kind, (), shape)


def order(outputs: Iterable[Node], is_leaf: Callable[[Node], bool] | None = None) -> list[Node]:
    """Each node that the outputs need, after its arguments. It does not look behind a leaf."""
    seen: set[Node] = set()
    nodes: list[Node] = []
    parents: list[tuple[Node, Iterator[Node]]] = []
    waiting = iter(outputs)
    while True:
        for node in waiting:
            if node not in seen:
                seen.add(node)
                if node.args and not (is_leaf and is_leaf(node)):
                    parents.append((node, waiting))
                    waiting = iter(node.args)
                    break
                nodes.append(node)
        else:
            if not parents:
                break
            node, waiting = parents.pop()
            nodes.append(node)
    if len(nodes) > MAX_NODES:
        raise ValueError(
            f"The model has {len(nodes):,} operations, and the limit is {MAX_NODES:,}. "
            "Write its loop with arrays or with fo.scan."
        )
    return nodes


is_known: Callable[[Node], bool] = operator.attrgetter("known")


# Elementwise operations

_ON_LITERALS: dict[str, Callable[..., float]] = {
    "add": float.__add__,
    "subtract": float.__sub__,
    "multiply": float.__mul__,
    "negative": float.__neg__,
    "square": lambda a: a * a,
    "reciprocal": lambda a: 1.0 / a if a else math.inf,
}
_common_shape = lru_cache(maxsize=256)(np.broadcast_shapes)
_TAILS = ("expit", "ndtr")  # they underflow where their logs do not
_POWERS = {2.0: "square", 0.5: "sqrt", -1.0: "reciprocal"}


def _simpler(op: str, a: Node, b: Node) -> Node | None:
    """An equivalent that is cheaper or more accurate. `b` is `a` again for a unary operation."""
    left, right = (a.attr if a.op == "literal" else None), (b.attr if b.op == "literal" else None)
    if left is not None and right is not None and op in _ON_LITERALS:
        unary = op in ("negative", "square", "reciprocal")
        return constant(_ON_LITERALS[op](left) if unary else _ON_LITERALS[op](left, right))
    if op == "multiply":
        return b if left == 1 else a if right == 1 else None
    if op == "add":
        return b if left == 0 else a if right == 0 else None
    if op == "subtract":
        return a if right == 0 else -b if left == 0 else None
    if op == "divide":
        is_scale = b.op == "exp" or (b.op == "segment" and b.args[0].op == "exp" and a.size > 1)
        return a if right == 1 else a * apply("reciprocal", b) if is_scale else None
    if op == "logaddexp":
        return apply("add_logs", a, b, apply("decay_apart", a, b))
    if a.op == "exp" and (op == "reciprocal" or (op == "square" and a.size == 1)):
        power = -1.0 if op == "reciprocal" else 2.0  # as one exponential, the gradient is shorter
        return apply("exp", times(a.args[0], power))
    if op == "gate" and left:
        return a * b
    if op == "power" and right is not None:
        if right in (3, 4):
            return apply("square", a) * apply("power", a, right - 2)
        return a if right == 1 else apply(_POWERS[right], a) if right in _POWERS else None
    if op == "negative" and a.op == "negative":
        return a.args[0]
    if op == "log":
        if a.op == "sqrt":
            return apply("log", a.args[0]) * 0.5
        if a.op == "expit":
            return -apply("softplus", -a.args[0], a.args[1])
        if a.op == "ndtr":
            return apply("log_ndtr", a.args[0])
        if a.op == "multiply" and a.args[0].op in _TAILS and (factor := coefficient(a)[0]) > 0:
            return apply("log", a.args[0]) + apply("log", factor) if factor != 1 else None
        return a.args[0] if a.op == "exp" else ZERO if left == 1 else None
    if op == "log1p" and a.op == "negative" and a.args[0].op == "expit":
        return -apply("softplus", *a.args[0].args)
    if op == "log1p" and a.op == "negative" and a.args[0].op == "ndtr":
        return apply("log_ndtr", -a.args[0].args[0])
    return None


def apply(op: str, *operands: Node | float) -> Node:
    """An elementwise operation. Each operand ends up of the result's size, or a single number."""
    args = tuple([x if isinstance(x, Node) else _literal(float(x)) for x in operands])
    simpler = _simpler(op, args[0], args[-1])
    if simpler is not None:
        return simpler
    shape = args[0].shape
    for arg in args[1:]:
        if not shape:
            shape = arg.shape
        elif arg.shape and arg.shape != shape:
            shape = _common_shape(*[x.shape for x in args])
            args = tuple(reshape(x, ()) if x.size == 1 else broadcast_to(x, shape) for x in args)
            break
    return Node(op, args, shape)


def coefficient(x: Node) -> tuple[float, Node]:
    """x as a literal times the rest."""
    if x.op == "literal":
        return x.attr, ONE
    if x.op == "multiply" and x.args[1].op == "literal":
        return x.args[1].attr, x.args[0]
    return (-1.0, x.args[0]) if x.op == "negative" else (1.0, x)


def times(a: Node, b: Node | float) -> Node:
    """A product of single numbers, with the literals among its factors folded into one."""
    (p, x), (q, y) = coefficient(a), coefficient(b) if isinstance(b, Node) else (b, ONE)
    return (y if x is ONE else x if y is ONE else x * y) * (p * q)


def add_all(numbers: list[Node]) -> Node:
    """In pairs, which keeps the chain of dependent additions short."""
    while len(numbers) > 1:
        pairs = [a + b for a, b in zip(numbers[::2], numbers[1::2])]
        numbers = pairs + numbers[2 * len(pairs) :]
    return numbers[0] if numbers else ZERO


# Structure


def reshape(x: Node, shape: Shape) -> Node:
    if math.prod(shape) != x.size:
        raise ValueError(f"Cannot reshape an array of shape {x.shape} to {shape}.")
    x = x.args[0] if x.op == "reshape" else x
    return x if x.shape == shape else Node("reshape", (x,), shape)


def _around(shape: Shape, axis: int) -> tuple[int, int, int]:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def broadcast_to(x: Node, shape: Shape) -> Node:
    if x.shape == shape:
        return x
    if len(x.shape) > len(shape) or (x.size != 1 and _common_shape(x.shape, shape) != shape):
        raise ValueError(f"Cannot broadcast an array of shape {x.shape} to {shape}.")
    if x.size == 1 and math.prod(shape) != 1:
        return Node("broadcast", (x,), shape, (1, math.prod(shape), 1))
    grown = (1,) * (len(shape) - len(x.shape)) + x.shape
    for axis in reversed(range(len(shape))):
        if grown[axis] != shape[axis]:
            grown = (*grown[:axis], *shape[axis:])
            x = Node("broadcast", (x,), grown, _around(grown, axis))
    return reshape(x, shape)


def reduce(op: str, x: Node, axis: int) -> Node:
    """The "sum" or "max" along an axis, or the "shift": a maximum that passes no gradient."""
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return (
        reshape(x, shape) if x.shape[axis] == 1 else Node(op, (x,), shape, _around(x.shape, axis))
    )


def sum_all(x: Node) -> Node:
    return reshape(x, ()) if x.size == 1 else Node("sum", (x,), (), (1, x.size, 1))


def cumsum(x: Node, axis: int) -> Node:
    return Node("cumsum", (x,), x.shape, (*_around(x.shape, axis), False))


def recurrence(factors: Node, terms: Node, start: Node, backwards: bool = False) -> Node:
    """s[0] = start and s[t + 1] = factors[t] s[t] + terms[t], or the same from the other end.

    `factors` may be a single number. A state of zero times anything is zero.
    """
    return Node("recurrence", (factors, terms, start), (terms.size + 1,), backwards)


def matrix_recurrence(a: Node, terms: Node, start: Node, backwards: bool = False) -> Node:
    """`recurrence` for rows of a few numbers: s[t + 1] = s[t] a[t] + terms[t]. `a` may be fixed."""
    steps, k = terms.shape
    return Node("matrix_recurrence", (a, terms, start), (steps + 1, k), backwards)


def segment(x: Node, start: int, shape: Shape) -> Node:
    """The elements of flat `x` from `start` on."""
    size = math.prod(shape)
    assert 0 <= start <= x.size - size
    return reshape(x, shape) if size == x.size else Node("segment", (x,), shape, start)


def split(x: Node, shapes: Iterable[Shape]) -> list[Node]:
    """The inverse of `pack`."""
    pieces, start = [], 0
    for shape in shapes:
        pieces.append(segment(x, start, shape))
        start += pieces[-1].size
    return pieces


def pack(pieces: Sequence[Node]) -> Node:
    """The flattened pieces, end to end."""
    shape = (sum(piece.size for piece in pieces),)
    if len(pieces) < 2:
        return reshape(pieces[0], shape) if pieces else constant([])
    return Node("pack", tuple(pieces), shape)


def take(x: Node, index: Node) -> Node:
    """x[index], along the first axis."""
    return Node("take", (x, index), index.shape + x.shape[1:], math.prod(x.shape[1:]))


def rearrange(x: Node, how: Callable[[np.ndarray], np.ndarray]) -> Node:
    """Any NumPy function that only moves elements, learnt by applying it to their positions."""
    positions = np.asarray(how(np.arange(x.size).reshape(x.shape)))
    flat = positions.ravel()
    if flat.size < 2 or (flat[1:] - flat[:-1] == 1).all():
        return segment(x, int(flat[0]) if flat.size else 0, positions.shape)
    inner = positions.shape[-1]
    rows = flat.reshape(-1, inner)
    whole_rows = x.size % inner == 0 and (rows[:, 0] % inner == 0).all()
    if not (whole_rows and (rows[:, 1:] - rows[:, :-1] == 1).all()):
        inner, rows = 1, flat[:, None]
    return Node("take", (x, constant(rows[:, 0] // inner)), positions.shape, inner)


def transpose(x: Node) -> Node:
    """Of a matrix."""
    if x.op == "transpose":
        return x.args[0]
    return reshape(x, x.shape[::-1]) if 1 in x.shape else Node("transpose", (x,), x.shape[::-1])


def concatenate(pieces: Sequence[Node], axis: int) -> Node:
    packed = pack(pieces)
    if len({p.shape[:axis] + p.shape[axis + 1 :] for p in pieces}) == 1 and axis == 0:
        return reshape(packed, (sum(p.shape[0] for p in pieces), *pieces[0].shape[1:]))
    ends = np.cumsum([piece.size for piece in pieces])[:-1]
    return rearrange(
        packed,
        lambda at: np.concatenate(
            [part.reshape(piece.shape) for part, piece in zip(np.split(at, ends), pieces)], axis
        ),
    )


def matmul(a: Node, b: Node) -> Node:
    """Of two matrices."""
    (rows, shared), (also_shared, columns) = a.shape, b.shape
    if shared != also_shared:
        raise ValueError(f"Cannot multiply matrices of shapes {a.shape} and {b.shape}.")
    # Vectors should run along the long side, where turning the matrix round costs nothing.
    if columns == 1 < rows and (a.op == "transpose" or (a.known and rows > shared)):
        return transpose(Node("matmul", (transpose(b), transpose(a)), (1, rows)))
    if rows == 1 < columns and b.op == "transpose" and (not b.known or shared > columns):
        return transpose(Node("matmul", (transpose(b), transpose(a)), (columns, 1)))
    return Node("matmul", (a, b), (rows, columns))


def cholesky(a: Node) -> Node:
    return Node("cholesky", (a,), a.shape)


def solve_lower(lower: Node, b: Node, transposed: bool = False) -> Node:
    """Solve L x = b, or Lᵀ x = b, for a matrix b."""
    if lower.shape != (b.shape[0],) * 2:
        raise ValueError(f"Cannot solve a system of shapes {lower.shape} and {b.shape}.")
    return Node("solve_transposed" if transposed else "solve_triangular", (lower, b), b.shape)


def call(function: Any, x: Node, size: int) -> Node:
    """A `machine.Callout` from flat `x` to `size` numbers.

    To be differentiated, these are a value and then its gradient.
    """
    return Node("call", (x,), (size,), function)
