"""Recognising the forward algorithm of a hidden Markov chain in a loop, however it is spelt."""

from __future__ import annotations

import math

import numpy as np

from foerster.engine import graph
from foerster.engine.compile.tape import value
from foerster.engine.graph import Node, apply, reshape, rewrite
from foerster.engine.native.lanes import WIDTH
from foerster.engine.numeric.log_recurrence import Sizes


def _inside_logsumexp(x: Node) -> Node | None:
    """The sum of exponentials in a long `functions.logsumexp`, if x is one."""
    if x.op != "add" or x.args[0].op != "where":
        return None
    (is_empty, least, log), shift = x.args[0].args, x.args[1]
    if (is_empty.op, log.op, least.op) != ("equal", "log", "literal") or least.attr != -math.inf:
        return None
    if is_empty.args != (total := log.args[0], graph.ZERO):
        return None
    if total.op != "sum" or total.args[0].op != "exp" or total.args[0].args[0].op != "subtract":
        return None
    spread = total.args[0].args[0].args[1]
    is_shift = spread.op == "broadcast" and spread.attr == total.attr
    return total if is_shift and reshape(spread.args[0], shift.shape).args == shift.args else None


def _terms(x: Node, k: int) -> Node | None:
    """The matrix whose logsumexp down each column is x."""
    if x.op == "add_logs":
        terms = [x]
        while terms[0].op == "add_logs":
            terms[:1] = terms[0].args[:2]
        fits = len(terms) == k and all(term.size == k for term in terms)
        return reshape(graph.pack(terms), (k, k)) if fits else None
    if (total := _inside_logsumexp(x)) is None or total.attr not in ((1, k, k), (k, k, 1)):
        return None
    matrix = reshape(total.args[0].args[0].args[0], (k, k))
    return matrix if total.attr[0] == 1 else graph.transpose(matrix)


def _adds_state_to_rows(matrix: Node, state: Node, recurrent: set[Node]) -> bool:
    """Whether element (i, j) is state[i] plus something that needs no state."""
    places = {state: graph.constant(np.arange(state.size).reshape(state.shape))}
    recurrent = rewrite.dependents(graph.order([matrix], recurrent.__contains__), recurrent)
    for node in graph.order([matrix], lambda x: x not in recurrent):
        inside = [arg for arg in node.args if arg in recurrent]
        if node is state or node not in recurrent:
            continue
        if node.op == "pack" and len(inside) == len(node.args):
            places[node] = graph.pack([places[arg] for arg in inside])
        elif node.op == "pack" or len(inside) > 1:
            return False
        elif node.op == "add" or (node.op == "subtract" and inside[0] is node.args[0]):
            places[node] = graph.broadcast_to(places[inside[0]], node.shape)
        elif node.op in graph.MOVES and all(index.known for index in node.args[1:]):
            places[node] = rewrite.rebuild(node, (places[inside[0]], *node.args[1:]))
        else:
            return False
    return matrix in places and bool((np.arange(state.size) == value(places[matrix]).T).all())


def as_log_recurrence(body: rewrite.Body, args: tuple[Node, ...]) -> Node | None:
    """A loop's value, if its step is w'[j] = logsumexp over i of (w[i] + a[i, j]), plus b[j]."""
    (state, *others), (step, *_), steps = body.states, body.next, body.length
    k, recurrent = state.size, rewrite.dependents(graph.order([step], graph.is_known), [state])
    if others or k < 2 or state.shape != (k,):
        return None
    b = graph.ZERO
    while step.op in ("add", "subtract") and not recurrent.issuperset(step.args):
        first, last = step.args
        if step.op == "subtract" and last in recurrent:
            return None
        step, b = (first, apply(step.op, b, last)) if first in recurrent else (last, b + first)
    matrix = _terms(step, k) if step.shape == (k,) else None
    if matrix is None or not _adds_state_to_rows(matrix, state, recurrent):
        return None
    a, b = body.at_rest(args, matrix, graph.broadcast_to(b, (k,)))
    start, b, sizes = args[0], reshape(b, (b.size,)), Sizes(steps, k, k * k * (len(a.shape) > 2))
    c = graph.pack([start, graph.segment(b, 0, (b.size - k,))])
    u = Node("log_recurrence", (a, c), (sizes.forward,), sizes)
    return graph.pack([start, graph.segment(u, k, b.shape) + b, graph.constant(np.zeros(WIDTH))])
