"""Which rows of a column each element of a graph reads."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from foerster.engine import graph
from foerster.engine.compile.tape import value
from foerster.engine.graph import Node, rewrite
from foerster.engine.graph.operations import OPERATIONS
from foerster.engine.graph.provenance import origins
from foerster.model.constants import is_summary


def is_write(node: Node) -> bool:
    """Whether it puts values at fixed places, as `x[1:] = y` does."""
    return node.op == "where" and node.args[0].op == "constant"


def reach(outputs: Sequence[Node], column: Node, sign: int = 1) -> list[np.ndarray]:
    """The last row that each element reads, or -inf. With a `sign` of -1, minus the first row.

    It is exact through arithmetic, moves, sums and recurrences. Any other operation counts as
    reading all that its operands do.
    """
    rows = sign * np.arange(float(column.shape[0])).reshape(-1, *[1] * (len(column.shape) - 1))
    found = {column: np.broadcast_to(rows, column.shape)}
    nodes = graph.order(outputs, is_summary)
    readers = rewrite.dependents([x for x in nodes if not is_summary(x)], [column]) - {column}

    def of(node: Node) -> np.ndarray:
        return found[node] if node in found else np.broadcast_to(-np.inf, node.shape)

    for node in filter(readers.__contains__, nodes):
        latest = _through(node, [of(arg) for arg in node.args])
        found[node] = np.broadcast_to(latest.ravel(), node.size).reshape(node.shape)
    return [of(node) for node in outputs]


def _through(node: Node, args: list[np.ndarray]) -> np.ndarray:
    op, kind, first = node.op, OPERATIONS[node.op].kind, args[0]
    if is_write(node):
        return np.where(value(node.args[0]).ravel(), args[1].ravel(), args[2].ravel())
    if kind == "elementwise":
        return np.maximum.reduce(np.broadcast_arrays(*(x.ravel() for x in args)))
    if op == "observed":
        return first
    if moved := origins(node, np.arange(node.size)):
        starts = np.cumsum([0, *(x.size for x in args)])
        found = np.concatenate([x.ravel() for x in args])[starts[moved[0]] + moved[1]]
        return np.maximum(found, np.repeat(args[1], node.attr)) if op == "take" else found
    if op == "take":
        return np.repeat(np.maximum(args[1].ravel(), first.max(initial=-np.inf)), node.attr)
    if op == "cumsum" and not node.attr[3]:
        return np.maximum.accumulate(first.reshape(node.attr[:3]), 1)
    if kind == "axis" and op != "cumsum":
        return first.reshape(node.attr[:3]).max(1, initial=-np.inf)
    if op == "matmul":
        return np.maximum.outer(first.max(1, initial=-np.inf), args[1].max(0, initial=-np.inf))
    if op == "recurrence" and not node.attr:
        factors, terms, start = (x.ravel() for x in args)
        return np.maximum.accumulate(np.append(start, np.maximum(factors, terms)))
    if op == "loop":
        return _through_loop(node.attr, args)
    return np.array(max(x.max(initial=-np.inf) for x in args))


def _through_loop(body: graph.Body, args: list[np.ndarray]) -> np.ndarray:
    """Each state has read the starts, the closed-over values and the rows so far."""
    starts, rows, closures = body.group(args)
    first = max(x.max(initial=-np.inf) for x in (*starts, *closures))
    steps = [x.reshape(body.length, -1).max(1, initial=-np.inf) for x in rows]
    latest = np.maximum.reduce([np.full(body.length, first), *steps])
    latest, found = np.maximum.accumulate(np.append(first, latest)), np.zeros(body.offsets()[-1])
    for state, offset in zip(body.states, body.offsets()):
        found[offset:][: state.size * len(latest)] = np.repeat(latest, state.size)
    return found
