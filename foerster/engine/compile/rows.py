"""Computing only some rows of an array, and the rewrites of a long sum that follow from that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from foerster.engine import graph
from foerster.engine.compile.terms import Term
from foerster.engine.graph import ONE, Node, apply, reshape, single
from foerster.engine.graph.affine import affine, coefficient_of
from foerster.engine.graph.operations import ELEMENTWISE
from foerster.engine.graph.values import value
from foerster.engine.native.memory import LARGE
from foerster.engine.numeric import linalg
from foerster.engine.numeric.repeats import number_rows

_FEWEST_ROWS = 48  # a shorter sum takes less time than the instructions that a rewrite adds
_MOST_COLUMNS = 256  # of a least-squares problem, whose factorisation grows with their square
_ROWS_PER_COLUMN = 3  # with fewer, its triangular factor is hardly smaller than the rows
_MOST_LEVELS = 24  # of a group effect as dense columns. More are cheaper as merged rows.
_DISTINCT, _DISTINCT_IF_LARGE = 0.7, 1 / 8  # the largest share of distinct rows worth merging
_PIECE = 16384  # rows that are worked on at a time, to bound the memory of a rewrite
_BLOCK = 1024  # a dozen vectors of this length stay in the fastest caches
_FEWEST_BLOCKS, _MOST_BLOCKS = 4, 256  # fewer fit in the cache anyway, and more make a long tape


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


def _latent_of(leaf: Node) -> Node:
    """The vector that a take or a product reads beside its table."""
    return leaf.args[leaf.args[0].known]


class Rows:
    """The part of a graph that works element by element on arrays of one size."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        def is_leaf(node: Node) -> bool:
            passes = node.op in ELEMENTWISE or node.op == "reshape"
            return node.known or node.size == 1 or not passes

        self.outputs, self.nodes = outputs, graph.order(outputs, is_leaf)
        leaves = [node for node in self.nodes if is_leaf(node) and not single(node)]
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
            if number := single(node):
                part = number
            elif node not in self.tables:
                args = [chosen[arg] for arg in node.args]
                part = args[0] if node.op == "reshape" else apply(node.op, *args)
            elif node.known and table is not None:
                part = _view(table[0, index])
            elif table is None:
                part = graph.take(graph.pack([node]), graph.constant(positions))
            elif node.op == "take":
                part = graph.take(graph.pack(node.args[:1]), _view(table[0, index]))
            else:
                weights = reshape(_latent_of(node), (1, len(table)))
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
        return number_rows(columns, int(min(_DISTINCT * n, max(LARGE, _DISTINCT_IF_LARGE * n))))


def _design(x: Node, most: int) -> tuple[np.ndarray, list[Node]] | None:
    """Known columns and their latent weights, if x combines at most `most` such columns."""
    rows = Rows([x])
    latents = {leaf: _latent_of(leaf) for leaf in rows.tables if rows.separate and not leaf.known}
    if any(leaf.op == "take" and of.size > _MOST_LEVELS for leaf, of in latents.items()):
        return None
    terms = affine(x, latents.values(), most) if rows.separate else None
    if not terms or sum([term.source.size for term in terms]) > most:
        return None
    if not all(term.weights.known for term in terms):
        return None
    columns, weights = [], []
    for term in terms:
        literal, rest = graph.coefficient(term.scale)
        columns.append(term.matrix(x.size) * literal)
        weights.append(term.source * rest)
    return np.concatenate(columns), weights


def _least_squares(term: Term) -> Term:
    """|A w|² as |R w|², for the triangular factor R of A. Unlike AᵀA, that loses no accuracy."""
    scale, x = term
    if x.op != "square" or x.known or x.size < _FEWEST_ROWS:
        return term
    count, factor = -(-x.size // _PIECE), np.empty((0, 0))
    for start, end in pairwise([x.size * piece // count for piece in range(count + 1)]):
        (part,) = Rows(x.args).select(slice(start, end)) if count > 1 else x.args
        with np.errstate(all="ignore"):
            if not (found := _design(part, min(_MOST_COLUMNS, x.size // _ROWS_PER_COLUMN))):
                return term
            columns, weights = found  # beside which the factor so far stands for the earlier rows
            factor = linalg.triangular_factor(np.hstack([factor.T, columns]) if start else columns)
    if not np.isfinite(factor).all():
        return term
    row = reshape(graph.pack(weights), (1, len(factor)))
    return scale, apply("square", graph.matmul(row, graph.constant(factor.T)))


def _outcome(x: Node) -> tuple[str, np.ndarray | None, Node]:
    """x as the "product" y·f, as the "squares" (y - f)² or as just f, for known y."""
    kind, pairs = "product", [x.args, x.args[::-1]] if x.op == "multiply" else []
    if x.op == "square":
        terms = affine(x.args[0], ()) or []
        data = [term for term in terms if term.weights.known and term.scale.known]
        rest = [t._replace(scale=graph.times(t.scale, -1.0)) for t in terms if t not in data]
        y, f = (coefficient_of(ONE, part, x.shape) for part in (data, rest))
        kind, pairs = "squares", [(y, f)]
    for y, f in pairs:
        if y.known and y.size == x.size and np.isfinite(value(y)).all():
            return kind, value(y).ravel(), graph.broadcast_to(f, x.shape)
    return "product", None, x


def _merged(terms: list[Term]) -> list[Term]:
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
    if (n := terms[0][1].size) < _FEWEST_BLOCKS * _BLOCK:
        return terms
    rows = Rows([x for _, x in terms])
    # Each block scatters its gradient into a whole copy of whatever it takes from.
    sources = [leaf.args[0].size for leaf in rows.tables if leaf.op == "take" and not leaf.known]
    least = -(-_FEWEST_BLOCKS * max(sources, default=0) // _BLOCK)
    length = _BLOCK * max(1, least, n // (_MOST_BLOCKS * _BLOCK))
    if n < _FEWEST_BLOCKS * length or not rows.separate:
        return terms
    blocks = [rows.select(slice(start, start + length)) for start in range(0, n, length)]
    sums = [graph.add_all([graph.sum_all(x) for x in parts]) for parts in zip(*blocks)]
    return [(scale, total) for (scale, _), total in zip(terms, sums)]


def _by_size(rewrite: Callable[[list[Term]], list[Term]], terms: list[Term]) -> list[Term]:
    """The terms, with the long ones of each length rewritten together."""
    alike: dict[int, list[Term]] = defaultdict(list)
    for scale, x in terms:
        alike[0 if x.known or x.size < _FEWEST_ROWS else x.size].append((scale, x))
    return alike.pop(0, []) + [term for long in alike.values() for term in rewrite(long)]


def least_squares(terms: list[Term]) -> list[Term]:
    """The terms, with each sum of squares that is linear in a few latents reduced to a few rows."""
    return [_least_squares(term) for term in terms]


def merge_rows(terms: list[Term]) -> list[Term]:
    """The terms, with rows merged where only a linear or Gaussian outcome tells them apart."""
    return _by_size(_merged, terms)


def in_blocks(terms: list[Term]) -> list[Term]:
    """The terms, with long rows cut into blocks that go through all their passes while in cache."""
    return _by_size(_in_blocks, terms)
