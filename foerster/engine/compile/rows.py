"""Computing only some rows of an array, and the rewrites of a long sum that follow from that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from foerster.engine import graph
from foerster.engine.compile.plan import ELEMENTWISE
from foerster.engine.compile.tape import value
from foerster.engine.graph import ONE, ZERO, Node, apply, reshape
from foerster.engine.native.memory import LARGE
from foerster.engine.numeric import linalg
from foerster.engine.numeric.repeats import number_rows

Term = tuple[Node, Node]  # scale × sum(array)
Affine = list[tuple[np.ndarray, Node]]  # the sum of coefficients @ columns
_FEWEST_ROWS = 48
_MOST_COLUMNS = 256
_PIECE = 16384  # rows that are worked on at a time, to bound the memory of a rewrite
_BLOCK = 1024  # a dozen vectors of this length stay in the fastest caches


def _view(array: np.ndarray) -> Node:
    return graph.with_value("constant", array)


def _table(node: Node) -> np.ndarray | None:
    """The known numbers that a node reads for its elements, a column for each, if that is all."""
    if node.known:
        return value(node).reshape(1, -1)
    if node.op == "take" and node.attr == 1 and node.args[1].known:
        return value(node.args[1]).reshape(1, -1)
    if node.op == "matmul" and node.shape[0] == 1 and node.args[1].known:
        return value(node.args[1])
    if node.op == "matmul" and node.shape[1] == 1 and node.args[0].known:
        return value(node.args[0]).T
    return None


def _vector_of(product: Node) -> Node:
    return next(arg for arg in product.args if not arg.known)


def _is_single(node: Node) -> bool:
    return node.size == 1 or (node.op == "broadcast" and node.args[0].size == 1)


def _single(node: Node) -> Node:
    return reshape(node if node.size == 1 else node.args[0], ())


class Rows:
    """The part of a graph that works element by element on arrays of one size."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        def is_leaf(node: Node) -> bool:
            passes = node.op in ELEMENTWISE or node.op == "reshape"
            return node.known or node.size == 1 or not passes

        self.outputs, self.nodes = outputs, graph.order(outputs, is_leaf)
        leaves = [node for node in self.nodes if is_leaf(node) and not _is_single(node)]
        self.tables = {leaf: _table(leaf) for leaf in leaves}
        # Whether each row is a function of its own data and of values that all rows share.
        self.separate = all(table is not None for table in self.tables.values())

    def select(self, index: np.ndarray | slice) -> list[Node]:
        """These elements of each flattened output, computing no others where that can be helped."""
        size = self.outputs[0].size
        positions = np.arange(*index.indices(size)) if isinstance(index, slice) else index
        chosen: dict[Node, Node] = {}
        for node in self.nodes:
            table = self.tables.get(node)
            if _is_single(node):
                part = _single(node)
            elif node not in self.tables:
                args = [chosen[arg] for arg in node.args]
                part = args[0] if node.op == "reshape" else apply(node.op, *args)
            elif table is None:
                part = graph.take(reshape(node, (node.size,)), graph.constant(positions))
            elif node.known:
                part = _view(table[0, index])
            elif node.op == "take":
                part = graph.take(
                    reshape(node.args[0], (node.args[0].size,)), _view(table[0, index])
                )
            else:
                weights = reshape(_vector_of(node), (1, len(table)))
                part = reshape(graph.matmul(weights, _view(table[:, index])), positions.shape)
            chosen[node] = part
        return [graph.broadcast_to(chosen[output], positions.shape) for output in self.outputs]

    def distinct(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The first row of each set of identical rows, and each row's set; None if few repeat."""
        tables = [table for table in self.tables.values() if table is not None]
        columns = [column for table in tables for column in table]
        if not self.separate or not columns:
            return None
        n = len(columns[0])  # the search takes memory for each set, so long rows must repeat more
        return number_rows(columns, min(7 * n // 10, max(LARGE, n // 8)))

    def affine(self, rows: slice) -> Affine | None:
        """Rows of the first output as a few known columns with latent weights, if it is that."""
        n = self.outputs[0].size
        forms: dict[Node, Affine] = {}
        for node in self.nodes:
            form = (
                self._affine_leaf(node, rows)
                if node in self.tables or _is_single(node)
                else _combine(node, forms, rows)
            )
            if form is None or sum(len(columns) for columns, _ in form) > min(
                _MOST_COLUMNS, n // 3
            ):
                return None
            forms[node] = form
        return forms[self.outputs[0]]

    def _affine_leaf(self, node: Node, rows: slice) -> Affine | None:
        if _is_single(node):
            return [(np.broadcast_to(1.0, (1, self.outputs[0].size))[:, rows], _single(node))]
        table = self.tables[node]
        if table is None:
            return None
        if node.op == "take" and not node.known:
            levels = node.args[0].size
            return (
                [(1.0 * (table[:, rows] == np.arange(levels)[:, None]), node.args[0])]
                if levels <= 24
                else None
            )
        return [(table[:, rows], ONE if node.known else _vector_of(node))]


def _combine(node: Node, forms: dict[Node, Affine], rows: slice) -> Affine | None:
    op, first, last = node.op, node.args[0], node.args[-1]
    if op == "reshape":
        return forms[first]
    if op == "add":
        return forms[first] + forms[last]
    if op in ("subtract", "negative"):
        negated = [(columns, -weights) for columns, weights in forms[last]]
        return negated if op == "negative" else forms[first] + negated
    if op not in ("multiply", "divide"):
        return None
    for x, factor in [(first, last), (last, first)][: 1 + (op == "multiply")]:
        if _is_single(factor):
            return [(columns, apply(op, weights, _single(factor))) for columns, weights in forms[x]]
        if factor.known:
            by = value(factor).ravel()[rows]
            return [(getattr(np, op)(columns, by), weights) for columns, weights in forms[x]]
    return None


@np.errstate(all="ignore")
def _least_squares(term: Term) -> Term:
    """|A w|² = |R w|², for the triangular factor R of A. Unlike AᵀA, that loses no accuracy."""
    scale, x = term
    if x.op != "square":
        return term
    rows, factor = Rows(x.args), np.empty((0, 0))
    for start in range(0, x.size, _PIECE):
        if (form := rows.affine(slice(start, start + _PIECE))) is None:
            return term
        # The factor so far stands in for all the earlier rows.
        tall = np.concatenate([columns for columns, _ in form])
        factor = linalg.triangular_factor(np.hstack([factor.T, tall]) if start else tall)
    if not np.isfinite(factor).all():
        return term
    assert form is not None
    weights = reshape(graph.pack([weights for _, weights in form]), (1, len(factor)))
    return scale, apply("square", graph.matmul(weights, graph.constant(factor.T)))


def _residual(x: Node, depth: int = 8) -> tuple[Node, Node]:
    """(y, f) with x = y - f, where y gathers the known arrays that x adds or subtracts."""
    if x.known and x.size > 1:
        return x, ZERO
    if x.op not in ("add", "subtract") or x.size == 1 or not depth:
        return ZERO, -x
    (y, f), (z, g) = (_residual(arg, depth - 1) for arg in x.args)
    return (ZERO, -x) if y is z is ZERO else (apply(x.op, y, z), apply(x.op, f, g))


def _outcome(x: Node) -> tuple[str, np.ndarray | None, Node]:
    """x as "product" y·f, as "squares" (y - f)² or as just f, for known y."""
    kind, pairs = "product", [x.args, x.args[::-1]] if x.op == "multiply" else []
    if x.op == "square":
        kind, pairs = "squares", [_residual(x.args[0])]
    for y, f in pairs:
        if y.known and y.size == f.size and np.isfinite(value(y)).all():
            return kind, value(y).ravel(), f
    return "product", None, x


def _merge(terms: list[Term]) -> list[Term]:
    """Count once the rows that are identical, or differ only in a linear or Gaussian outcome."""
    outcomes = [_outcome(x) for _, x in terms]
    rows = Rows([f for _, _, f in outcomes])
    found = rows.distinct()
    if found is None:
        return terms
    first, sets = found
    pieces = [slice(start, start + _PIECE) for start in range(0, len(sets), _PIECE)]

    def add_up(y: np.ndarray) -> np.ndarray:
        sums = np.zeros(len(first))
        for at in pieces:
            np.add.at(sums, sets[at], y[at])
        return sums

    counts, merged = add_up(np.broadcast_to(1.0, sets.shape)), []
    for (scale, _), (kind, y, _), f in zip(terms, outcomes, rows.select(first)):
        sums = counts if y is None else add_up(y)
        if kind == "squares" and y is not None:
            means = sums / counts
            residuals = (graph.constant(means) - f) * graph.constant(np.sqrt(counts))
            within = graph.constant(sum(np.square(y[at] - means[sets[at]]).sum() for at in pieces))
            merged += [(scale, apply("square", residuals)), (scale, within)]
        else:
            merged.append((scale, graph.constant(sums) * f))
    return merged


def _in_blocks(terms: list[Term]) -> list[Term]:
    """Cut long rows into blocks, so that each goes through all its passes while it is in cache."""
    n = terms[0][1].size
    rows = Rows([x for _, x in terms])
    # Each block scatters its gradient into a whole copy of whatever it takes from.
    sources = [leaf.args[0].size for leaf in rows.tables if leaf.op == "take" and not leaf.known]
    length = _BLOCK * max(1, -(-4 * max(sources, default=0) // _BLOCK), n // (256 * _BLOCK))
    if n < 4 * length or not rows.separate:
        return terms
    blocks = [rows.select(slice(start, start + length)) for start in range(0, n, length)]
    sums = [graph.add_all([graph.sum_all(x) for x in parts]) for parts in zip(*blocks)]
    return [(scale, total) for (scale, _), total in zip(terms, sums)]


def _by_size(terms: list[Term]) -> tuple[list[Term], list[list[Term]]]:
    """The short terms, and the long ones in sets of one length."""
    short: list[Term] = []
    long: dict[int, list[Term]] = defaultdict(list)
    for term in terms:
        x = term[1]
        (short if x.known or x.size < _FEWEST_ROWS else long[x.size]).append(term)
    return short, list(long.values())


def condense(terms: list[Term]) -> list[Term]:
    """Terms with the same sum, over fewer rows or with fewer trips to memory."""
    short, long = _by_size(terms)
    terms = short + [_least_squares(term) for alike in long for term in alike]
    for rewrite in (_merge, _in_blocks):
        short, long = _by_size(terms)
        terms = short + [term for alike in long for term in rewrite(alike)]
    return terms
