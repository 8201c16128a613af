"""Computing a narrow array of many rows as a few long columns, which fill the vector lanes.

Rows of two or three numbers make every broadcast, product and sum along them a loop of tiny loops.
As columns, a broadcast costs nothing, and the rewrites of long sums apply to each. Each array that
is split is put together again by moves alone, which its readers see through, and so never run.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from foerster.engine import graph
from foerster.engine.graph import Node, apply, reshape, transpose
from foerster.engine.graph.operations import OPERATIONS
from foerster.engine.graph.provenance import elements, source_of
from foerster.engine.graph.rewrite import transform
from foerster.engine.graph.values import value

_WIDEST = 16  # two vectors: wider rows fill the lanes well enough
_ROWS_PER_COLUMN = 12  # with fewer, the instructions that each column adds outweigh the gain
_MOST_PRODUCTS = 64  # elements of a small matrix, each of which becomes an instruction


def is_narrow(rows: int, columns: int) -> bool:
    """Whether a matrix of this shape is better computed by columns."""
    return 1 < columns <= _WIDEST and columns * _ROWS_PER_COLUMN <= rows


def _width(node: Node) -> int:
    """The number of columns if the array is narrow, and else 0."""
    rows = node.shape[0] if node.shape[1:] and node.size else 0
    return node.size // rows if rows and is_narrow(rows, node.size // rows) else 0


def _columns(x: Node, width: int) -> list[Node]:
    """Each column of x, as a vector or as a single number that stands for one."""
    if x.size == 1:
        return [reshape(x, ())] * width
    if x.known:
        return [graph.with_value("constant", column) for column in value(x).reshape(-1, width).T]
    return [elements(x, np.arange(k, x.size, width)) for k in range(width)]


def _combinations(columns: list[Node], weights: Node) -> list[Node]:
    """The columns of the product with a small matrix."""
    width, numbers = weights.shape[1], _columns(weights, weights.size)
    pairs = (zip(columns, numbers[k::width]) for k in range(width))
    return [graph.add_all([x * weight for x, weight in column]) for column in pairs]


def _has_short_rows(node: Node) -> bool:
    """Whether it is a latent that is repeated, or taken a row at a time."""
    node = node.args[0] if node.op == "reshape" else node
    if node.op == "take":
        return not node.known and node.attr > 1 and node.args[1].known
    return not node.known and node.op == "broadcast" and node.args[0].size > 1


class _Splitter:
    def __init__(self) -> None:
        self.split: set[Node] = set()  # the arrays that are only moves of columns

    def __call__(self, original: Node, node: Node) -> Node | None:
        is_split, kind = not self.split.isdisjoint(node.args), OPERATIONS[node.op].kind
        if columns := self._columns_of(node, is_split):
            return self._joined(columns, node.shape)
        if is_split and kind == "move" and node.size:
            return self._picked(node)
        if is_split and node.op == "sum":
            return self._summed(node)
        if is_split and len(node.shape) == 2 and is_narrow(*node.shape[::-1]):
            return self._transposed(node)
        return None

    def _joined(self, columns: list[Node], shape: graph.Shape, axis: int = 1) -> Node:
        """The array that has these columns or, if `axis` is 0, these rows."""
        packed = graph.stack(columns, (shape[1 - axis],))
        self.split.add(joined := reshape(transpose(packed) if axis else packed, shape))
        return joined

    def _columns_of(self, node: Node, is_split: bool) -> list[Node] | None:
        width, kind = _width(node), OPERATIONS[node.op].kind
        if width and kind == "move" and is_split:
            return _columns(node, width)
        if width and kind == "elementwise" and (is_split or any(map(_has_short_rows, node.args))):
            return [apply(node.op, *row) for row in zip(*(_columns(x, width) for x in node.args))]
        if node.op != "matmul" or not node.args[1].size:
            return None
        a, b = node.args
        if a.known and width:
            weights = (graph.broadcast_to(x, b.shape[:1]) for x in _columns(b, width))
            return [graph.pack([graph.matmul(a, reshape(x, (x.size, 1)))]) for x in weights]
        if not a.known and _width(a) and (is_split or width) and b.size <= _MOST_PRODUCTS:
            return _combinations(_columns(a, a.shape[1]), b)
        return None

    def _picked(self, move: Node) -> Node:
        """A move's elements, if they lie in one column or are one from each row."""
        source, at = source_of(move, np.arange(move.size), graph.is_known)
        if source.op != "pack" and source is not move:
            found = graph.broadcast_to(elements(source, at), (move.size,))
            return reshape(found, move.shape)
        source, at = source_of(move, np.arange(move.size), lambda x: _width(x) > 0)
        if (width := _width(source)) and np.array_equal(at // width, np.arange(source.shape[0])):
            chosen = enumerate(_columns(source, width))
            gated = [apply("gate", graph.constant(at % width == k), x) for k, x in chosen]
            return reshape(graph.add_all(gated), move.shape)
        self.split.add(move)
        return move

    def _summed(self, node: Node) -> Node | None:
        """A sum along the short axis or the long one."""
        (x,), (outer, n, inner) = node.args, node.attr
        if inner == 1 and is_narrow(outer, n):
            found = graph.add_all(_columns(x, n))
        elif outer == 1 and is_narrow(inner, n):
            found = graph.add_all(_columns(transpose(reshape(x, (n, inner))), n))
        elif outer == 1 and is_narrow(n, inner):
            columns = (graph.broadcast_to(column, (n,)) for column in _columns(x, inner))
            found = graph.pack([graph.sum_all(column) for column in columns])
        else:
            return None
        return reshape(graph.broadcast_to(found, (node.size,)), node.shape)

    def _transposed(self, node: Node) -> Node | None:
        """An operation on a few long rows, as a multivariate normal has a solve and squares."""
        k, first = node.shape[0], node.args[0]
        if OPERATIONS[node.op].kind == "elementwise":
            lines = (_columns(transpose(x) if x.size > 1 else x, k) for x in node.args)
            return self._joined([apply(node.op, *row) for row in zip(*lines)], node.shape, 0)
        if node.op != "solve_triangular" or first.size > _MOST_PRODUCTS:
            return None
        inverse = graph.solve_lower(first, graph.constant(np.eye(k)))
        rows = _columns(transpose(node.args[1]), k)
        weights = graph.split(inverse, [()] * first.size)
        products = (zip(rows, weights[i * k : i * k + i + 1]) for i in range(k))
        solved = [graph.add_all([x * weight for x, weight in pairs]) for pairs in products]
        return self._joined(solved, node.shape, 0)


def by_columns(outputs: Sequence[Node]) -> list[Node]:
    """The same values, with narrow arrays computed as their columns."""
    nodes = graph.order(outputs, graph.is_known)
    if not any(_width(node) for node in nodes if node.shape[1:]):
        return list(outputs)
    return transform(outputs, _Splitter(), {node.op for node in nodes if node.args})
