"""Computing a tall, narrow array as a few long columns, which fill the vector lanes.

Rows of two or three numbers make every broadcast, product and sum along them a loop of tiny loops.
As columns, a broadcast costs nothing, and the rewrites of long sums apply to each.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from foerster.engine import graph
from foerster.engine.compile.assembler import in_range
from foerster.engine.compile.plan import ELEMENTWISE
from foerster.engine.compile.tape import value
from foerster.engine.graph import Node, apply, reshape
from foerster.engine.graph.rewrite import rebuild

_WIDEST, _ROWS_PER_COLUMN, _MOST_PRODUCTS = 16, 12, 64


def _width(node: Node) -> int:
    """The number of columns if the array is tall, and else 0."""
    if len(node.shape) < 2:
        return 0
    width = math.prod(node.shape[1:])
    return width if 1 < width <= min(_WIDEST, node.shape[0] // _ROWS_PER_COLUMN) else 0


def _is_move(node: Node) -> bool:
    return node.args[1].known if node.op == "take" else node.op in graph.MOVES


def _origin(node: Node, at: np.ndarray) -> tuple[Node, np.ndarray] | None:
    """The one array from which a move takes these elements, and their places in it."""
    op, source = node.op, node.args[0]
    if op == "reshape" or op == "segment":
        return source, at + node.attr if op == "segment" else at
    if op == "transpose":
        return source, at % node.shape[1] * node.shape[0] + at // node.shape[1]
    if op == "broadcast":
        _, n, inner = node.attr
        return source, at // (n * inner) * inner + at % inner
    if op == "take":
        rows = value(node.args[1]).ravel()[at // node.attr]
        if not in_range(rows, source.size // node.attr):
            return None
        return source, rows.astype(np.intp) * node.attr + at % node.attr
    start, lowest, highest = 0, at.min(), at.max()
    for piece in node.args[:_WIDEST]:
        if start <= lowest and highest < start + piece.size:
            return piece, at - start
        start += piece.size
    return None


def _elements(x: Node, at: np.ndarray) -> Node:
    """Those of flat x, or a single number if they are all one element."""
    if x.size == 1 or at.min() == at.max():
        return graph.segment(x, int(at[0]) * (x.size > 1), ())
    if x.known:
        return graph.with_value("constant", value(x).ravel()[at])
    if (np.diff(at) == 1).all():
        return graph.segment(x, int(at[0]), at.shape)
    return graph.take(reshape(x, (x.size,)), graph.constant(at))


class _Splitter:
    """Rebuilds a graph in order. A column is a vector, or a single number that stands for one."""

    def __init__(self) -> None:
        self.wholes: dict[Node, Node] = {}
        self.columns: dict[Node, list[Node]] = {}
        self.rows: dict[Node, list[Node]] = {}  # of a tall array's transpose
        self.moved: set[Node] = set()  # the elements of columns, in another arrangement

    def is_split(self, node: Node) -> bool:
        return node in self.columns or node in self.moved or node in self.rows

    def visit(self, node: Node) -> None:
        split = any(map(self.is_split, node.args))
        if rows := self._rows_of(node, split):
            self.rows[node], self.wholes[node] = rows, self._stacked(node, rows)
        elif columns := self._columns_of(node, split):
            self.columns[node] = columns
            self.wholes[node] = self._joined(node, columns)
        elif split and _is_move(node) and node.size:
            self.moved.add(node)
            self.wholes[node] = self._rebuilt(node)
        else:
            self.wholes[node] = (split and self._reduced(node)) or self._rebuilt(node)

    def _rebuilt(self, node: Node) -> Node:
        whole = self.wholes.__getitem__ if _is_move(node) else self.whole
        args = tuple(map(whole, node.args))
        return node if args == node.args else rebuild(node, args)

    def _joined(self, node: Node, columns: list[Node]) -> Node:
        return reshape(graph.transpose(self._stacked(node, columns)), node.shape)

    def _stacked(self, node: Node, columns: list[Node]) -> Node:
        n = node.size // len(columns)
        packed = graph.pack([graph.broadcast_to(x, (n,)) for x in columns])
        return reshape(packed, (len(columns), n))

    def whole(self, node: Node) -> Node:
        if node in self.moved and node.size and not _width(node):
            found = self.pick(node, np.arange(node.size))
            return reshape(graph.broadcast_to(found, (node.size,)), node.shape)
        return self.wholes[node]

    def pick(self, node: Node, at: np.ndarray) -> Node:
        """Some elements of a node, from as far back through its moves as they can be followed."""
        while not node.known:
            if rows_of := self.rows.get(node):
                which, places = np.divmod(at, node.shape[1])
                if which.min() == which.max():
                    return _elements(rows_of[which[0]], places)
            if self.is_split(node) and (width := len(self.columns.get(node, ())) or _width(node)):
                rows, which = np.divmod(at, width)
                if which.min() < which.max():
                    if len(at) * width == node.size and (np.diff(rows) == 1).all():
                        masks = (graph.constant(which == k) for k in range(width))
                        chosen = zip(masks, self.split(node, width))
                        return graph.add_all([apply("gate", *pair) for pair in chosen])
                elif node in self.columns:
                    return _elements(self.columns[node][which[0]], rows)
            if not (_is_move(node) and (origin := _origin(node, at))):
                break
            node, at = origin
        return _elements(self.wholes[node], at)

    def split(self, node: Node, width: int) -> list[Node]:
        if node.size == 1:
            return [reshape(self.whole(node), ())] * width
        if node.known:
            return [graph.with_value("constant", x) for x in value(node).reshape(-1, width).T]
        if len(self.columns.get(node, ())) == width:
            return self.columns[node]
        return [self.pick(node, np.arange(k, node.size, width)) for k in range(width)]

    def _rows_of(self, node: Node, split: bool) -> list[Node] | None:
        """As a multivariate normal's density has them: a solve for many vectors, then squares."""
        first, last = node.args[0], node.args[-1]
        if node.op == "transpose" and split and (width := _width(first)):
            return self.split(first, width)
        if node.op in ELEMENTWISE and len(node.args) == 1 and first in self.rows:
            return [apply(node.op, row) for row in self.rows[first]]
        if node.op == "solve_triangular" and last in self.rows and first.size <= _MOST_PRODUCTS:
            k = len(self.rows[last])
            inverse = graph.solve_lower(self.whole(first), graph.constant(np.eye(k)))
            weights = graph.split(inverse, [()] * first.size)
            products = (zip(self.rows[last], weights[i * k : i * k + i + 1]) for i in range(k))
            return [graph.add_all([x * y for x, y in pairs]) for pairs in products]
        return None

    def _columns_of(self, node: Node, split: bool) -> list[Node] | None:
        width = _width(node)
        if width and node.op in ELEMENTWISE and (split or any(map(_has_short_rows, node.args))):
            return [apply(node.op, *row) for row in zip(*(self.split(x, width) for x in node.args))]
        if node.op != "matmul" or not node.args[1].size:
            return None
        (a, b), (n, width) = node.args, node.shape
        if a.known and _width(node):
            weights = (graph.broadcast_to(x, b.shape[:1]) for x in self.split(b, width))
            return [reshape(graph.matmul(a, reshape(x, (x.size, 1))), (n,)) for x in weights]
        if not a.known and _width(a) and (split or width > 1) and b.size <= _MOST_PRODUCTS:
            ours, numbers = self.split(a, a.shape[1]), self.split(b, b.size)
            products = (zip(ours, numbers[k::width]) for k in range(width))
            return [graph.add_all([x * y for x, y in pairs]) for pairs in products]
        return None

    def _reduced(self, node: Node) -> Node | None:
        """A sum or a maximum of a split array: along its rows, along its columns, or whole."""
        x = node.args[0]
        if node.op == "sum" and x in self.rows and node.attr == (1, *x.shape):
            return graph.broadcast_to(graph.add_all(self.rows[x]), node.shape)
        if node.op not in ("sum", "max", "shift") or not (width := _width(x)):
            return None
        n = x.shape[0]
        if node.attr == (n, width, 1) and node.op == "sum":
            found = graph.broadcast_to(graph.add_all(self.split(x, width)), (n,))
        elif node.attr == (n, width, 1):
            found = graph.reduce(node.op, self._stacked(x, self.split(x, width)), 0)
        elif node.attr == (1, n, width):
            columns = (graph.broadcast_to(column, (n,)) for column in self.split(x, width))
            found = graph.pack([graph.reduce(node.op, column, 0) for column in columns])
        else:
            return None
        return reshape(found, node.shape)


def _has_short_rows(node: Node) -> bool:
    node = node.args[0] if node.op == "reshape" else node
    if node.op == "take":
        return not node.known and node.attr > 1 and node.args[1].known
    return not node.known and node.op == "broadcast" and node.args[0].size > 1


def by_columns(arrays: Sequence[Node]) -> list[Node]:
    """Arrays whose elements, all together, have the same sum."""
    nodes = graph.order(arrays, graph.is_known)
    if not any(map(_width, nodes)):
        return list(arrays)
    splitter, found = _Splitter(), []
    for node in nodes:
        if node.known or not node.args:
            splitter.wholes[node] = node
        else:
            splitter.visit(node)
    for x in arrays:
        if splitter.is_split(x) and (width := _width(x)):
            found += [graph.broadcast_to(part, x.shape[:1]) for part in splitter.split(x, width)]
        else:
            found.append(splitter.whole(x))
    return found
