"""Recognising a loop whose few states feed each other linearly, as in smoothing or an ARMA."""

from __future__ import annotations

from itertools import pairwise
from operator import itemgetter

import numpy as np

from foerster.engine import graph
from foerster.engine.compile.plan import ELEMENTWISE
from foerster.engine.graph import Node, reshape, rewrite
from foerster.engine.graph.gradient import pull_back
from foerster.engine.native.lanes import WIDTH

_MOST_STATES = 4  # the work grows with their square
_LINEAR = ("input", "add", "subtract", "negative", "sum", "cumsum", *graph.MOVES)


def _is_linear(node: Node, recurrent: set[Node]) -> bool:
    if node.op in ("multiply", "matmul"):
        return not recurrent.issuperset(node.args)
    return node.args[1] not in recurrent if node.op in ("divide", "take") else node.op in _LINEAR


def as_matrix_recurrence(body: rewrite.Body, args: tuple[Node, ...]) -> Node | None:
    """A loop's value, if its states together are a short vector s, and its step is s' = s a + b."""
    k = sum(state.size for state in body.states)
    recurrent = rewrite.dependents(graph.order(body.next, graph.is_known), body.states)
    if not 1 < k <= _MOST_STATES or not all(_is_linear(node, recurrent) for node in recurrent):
        return None
    if len(body.states) == 1 and all(x.op in ELEMENTWISE for x in recurrent - {*body.states}):
        return None  # separate series, which the loop runs abreast
    step = graph.pack(body.next)
    slopes = [pull_back([(step, graph.constant(unit))], body.states) for unit in np.eye(k)]
    matrix = graph.transpose(reshape(graph.pack([x for row in slopes for x in row]), (k, k)))
    start = graph.pack(body.group(args)[0])
    states = graph.matrix_recurrence(*body.at_rest(args, matrix, step), start)
    ends = np.cumsum([0, *(state.size for state in body.states)])
    columns = (itemgetter(np.s_[:, first:last]) for first, last in pairwise(ends))
    gap = graph.constant(np.zeros(WIDTH))
    return graph.pack([x for some in columns for x in (graph.rearrange(states, some), gap)])
