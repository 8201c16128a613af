"""Whether an array is an affine function of some others, and with what sparse coefficients."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from foerster.engine import graph
from foerster.engine.graph import ONE, Node, apply, reshape, times
from foerster.engine.graph.operations import OPERATIONS
from foerster.engine.graph.provenance import origins
from foerster.engine.graph.values import value

MOST_READS = 256  # for each element, which bounds the memory of a dense map


class Term(NamedTuple):
    """Element i of it is scale × Σᵣ weights[r, i] × source.flat[positions[r, i]].

    The source is `ONE` in a term of the offset. `scale` is a single number, and `weights` is `ONE`
    or a matrix. Neither reads any source. A matrix's axis has length 1 if nothing varies along it.
    `positions` is None if element i reads only element i of the source, or its only element.
    """

    source: Node
    scale: Node = ONE
    weights: Node = ONE
    positions: np.ndarray | None = None

    @property
    def reads(self) -> int:
        return 1 if self.positions is None else len(self.positions)

    def matrix(self, size: int) -> np.ndarray:
        """Known weights as a dense matrix (source.size, size), without the scale."""
        weights, count = np.broadcast_to(value(self.weights), (self.reads, size)), self.source.size
        at = np.arange(min(size, count))[None] if self.positions is None else self.positions
        if at.shape == (count, 1) and (at[:, 0] == np.arange(count)).all():
            return weights
        dense = np.zeros((count, size))
        np.add.at(dense, (at, np.arange(size)), weights)
        return dense


def coefficient_of(source: Node, terms: Iterable[Term], shape: graph.Shape) -> Node:
    """The sum of each element's coefficients in `source`, of this shape or as a single number.

    For the source `ONE` that is the offset.
    """
    total = graph.ZERO
    for term in terms:
        if term.source is source:
            weights = term.weights
            if term.reads > 1:
                full = graph.broadcast_to(weights, (term.reads, *(weights.shape[1:] or (1,))))
                weights = graph.reduce("sum", full, 0)
            total += reshape(weights, shape if weights.size != 1 else ()) * term.scale
    return total


def affine(node: Node, in_terms_of: Collection[Node], most: int = MOST_READS) -> list[Term] | None:
    """Terms that sum to `node`, if the graph shows it to be affine in these sources, or else None.

    It is None too if an element would read more than `most` others, or if the map goes through a
    linear operation that lists no summands: a scatter, a solve or a recurrence.
    """
    sources = set(in_terms_of)
    nodes = graph.order([node], lambda x: x.known or x in sources) if sources else []
    varying = graph.dependents(nodes, sources)
    if not all(OPERATIONS[x.op].linear for x in varying - sources):
        return None

    def is_whole(x: Node) -> bool:
        """Sums and multiples in the offset are opened too, which parts its data from its scales."""
        if x in varying or x.known or x.size == 1:
            return x in sources or x not in varying
        row = OPERATIONS[x.op]
        is_open = row.kind == "elementwise" and row.linear and not row.gated
        return not is_open and x.op != "reshape"

    forms: dict[Node, list[Term]] = {}
    for x in graph.order([node], is_whole):
        terms = [Term(x)] if x in sources else None if is_whole(x) else _of(x, forms, varying, most)
        if terms is None or (len(terms) > 1 and _reads(terms) > most):
            if x in varying:
                return None
            number = graph.single(x)
            terms = [Term(ONE, number) if number else Term(ONE, ONE, reshape(x, (1, x.size)))]
        forms[x] = terms
    return forms[node]


def _reads(terms: list[Term]) -> int:
    return sum([term.reads for term in terms])


def _of(x: Node, forms: dict[Node, list[Term]], varying: set[Node], most: int) -> list[Term] | None:
    """The terms of a linear operation, from those of its operands."""
    if x.op == "reshape":
        return forms[x.args[0]]
    row, places = OPERATIONS[x.op], range(len(x.args))
    for group in row.linear:
        others = [arg for place, arg in enumerate(x.args) if place not in places[group]]
        if varying.isdisjoint(others) and (
            x in varying or all(arg.known or graph.single(arg) for arg in others)
        ):
            break
    else:
        return None
    which = group.start or 0
    terms = forms[x.args[which]]
    if row.kind == "elementwise":
        return [_multiple(x, which, others[0], t) for t in terms] if others else _sum(x, forms)
    if row.summands:
        found = row.summands(x, which, most // _reads(terms))
        return found and [_read(term, *found) for term in terms]
    if not (moved := origins(x, np.arange(x.size))) or moved[1].min() < 0:
        return None
    operands, at = moved
    if isinstance(operands, int):
        return [_read(term, at[None], ONE) for term in forms[x.args[operands]]]
    if len(x.args) > most:
        return None
    masks = [(arg, operands[None] == place) for place, arg in enumerate(x.args) if arg.size]
    return [_read(t, at * mask, graph.constant(mask)) for arg, mask in masks for t in forms[arg]]


def _sum(x: Node, forms: dict[Node, list[Term]]) -> list[Term]:
    """The terms of a signed sum. Like terms are merged, or x + x would double them each time."""
    merged: dict[tuple[Node, Node, int], Term] = {}
    for arg, partial in zip(x.args, OPERATIONS[x.op].partials or ()):
        is_negated = partial and partial(x, *x.args)
        for source, scale, weights, positions in forms[arg]:
            if (key := (source, weights, id(positions))) in merged:
                scale = merged[key].scale - scale if is_negated else merged[key].scale + scale
            elif is_negated:
                scale = times(scale, -1.0)
            merged[key] = Term(source, scale, weights, positions)
    return list(merged.values())


def _multiple(x: Node, which: int, factor: Node, term: Term) -> Term:
    """A term of operand `which`, put through the product or quotient x with `factor`."""
    source, scale, weights, positions = term
    step = -1 if which else 1
    if number := graph.single(factor):
        return Term(source, apply(x.op, *(scale, number)[::step]), weights, positions)
    weights = apply(x.op, *(weights, reshape(factor, (1, x.size)))[::step])
    return Term(source, scale, weights, positions)


def _read(term: Term, at: np.ndarray, factors: Node) -> Term:
    """The term whose element i is Σᵣ factors[r, i] × term[at[r, i]]."""
    source, scale, weights, before = term
    positions = at[None] % source.size if before is None else before[:, at % before.shape[1]]
    rows = positions.shape[:2]
    if weights is not ONE:
        weights = graph.rearrange(weights, lambda place: place[:, at % place.shape[1]])
    weights = weights * factors
    if weights.size == 1:
        scale, weights = scale * reshape(weights, ()), ONE
    else:
        length = weights.shape[-1] if weights.shape else 1
        weights = reshape(graph.broadcast_to(weights, (*rows, length)), (math.prod(rows), length))
    return Term(source, scale, weights, positions.reshape(math.prod(rows), at.shape[1]))
