"""Rebuilding a graph on other inputs: one for one, as a batch, or as a loop.

A batch axis always comes last, which keeps every inner loop long and contiguous.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster.engine import graph
from foerster.engine.compile.plan import ELEMENTWISE
from foerster.engine.graph import ONE, ZERO, Node, apply, reshape
from foerster.engine.native.lanes import WIDTH


def rebuild(node: Node, args: tuple[Node, ...]) -> Node:
    if node.op in ELEMENTWISE:
        found = apply(node.op, *args)  # which forgets the shape of operands of one element
        return reshape(found, node.shape) if found.size == node.size else found
    if node.op in ("observed", "summary") and node.size == args[0].size:
        return args[0]
    if node.op in ("host", "summary"):
        raise TypeError(f"{node.attr} works on data alone, and here its input is simulated.")
    return Node(node.op, args, node.shape, node.attr)


def substitute(outputs: Sequence[Node], replacements: dict[Node, Node]) -> list[Node]:
    """`outputs` with some nodes replaced. `replacements` also remembers every node seen."""
    for node in graph.order(outputs, replacements.__contains__):
        if node not in replacements:
            args = tuple([replacements[arg] for arg in node.args])
            replacements[node] = node if args == node.args else rebuild(node, args)
    return [replacements[node] for node in outputs]


def dependents(nodes: Sequence[Node], sources: Collection[Node]) -> set[Node]:
    """The sources, and those of the ordered `nodes` that read them at any remove."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.args):
            found.add(node)
    return found


def repeat(x: Node, length: int) -> Node:
    """The same array for every member of a batch."""
    return graph.broadcast_to(reshape(x, (*x.shape, 1)), (*x.shape, length))


def batch_first(x: Node) -> Node:
    *shape, length = x.shape
    if not shape:
        return x
    return reshape(graph.transpose(reshape(x, (math.prod(shape), length))), (length, *shape))


def batch_last(x: Node) -> Node:
    length, *shape = x.shape
    if not shape:
        return x
    return reshape(graph.transpose(reshape(x, (length, math.prod(shape)))), (*shape, length))


class Batch:
    """Evaluates nodes for many values of some inputs at once. `stacked` maps each to its values."""

    def __init__(self, stacked: dict[Node, Node], length: int) -> None:
        self.length = length
        self.stacked: dict[Node, Node | None] = dict(stacked)  # None: the same throughout

    def varying(self, output: Node) -> Node | None:
        """The stacked values of `output`, or None if they are all the same."""
        stacked = self.stacked
        if output.known and output not in stacked:
            return None
        for node in graph.order([output], lambda node: node.known or node in stacked):
            if node not in stacked:
                stacked[node] = self._lift(node) if any(map(stacked.get, node.args)) else None
        return stacked[output]

    def __call__(self, node: Node) -> Node:
        return self.varying(node) or repeat(node, self.length)

    def _lift(self, node: Node) -> Node:
        op, length, shape = node.op, self.length, (*node.shape, self.length)
        varies = [self.stacked.get(arg) for arg in node.args]
        if op in ELEMENTWISE:
            args = [
                v or (reshape(x, (*x.shape, 1)) if x.shape else x)
                for v, x in zip(varies, node.args)
            ]
            return graph.broadcast_to(apply(op, *args), shape)
        if op in ("take", "scatter") and varies[1] is not None:
            return self._lift_index(node, varies[0], varies[1])
        if op == "matmul":
            return self._lift_product(node, *varies)
        first = self(node.args[0])
        if op in ("reshape", "observed"):
            return reshape(first, shape)
        if op == "segment":
            return graph.segment(first, node.attr * length, shape)
        if op == "pack":
            return reshape(graph.pack([self(arg) for arg in node.args]), shape)
        if op == "transpose":
            return graph.rearrange(first, lambda at: at.swapaxes(0, 1))
        if op in ("take", "scatter"):
            return Node(op, (first, node.args[1]), shape, node.attr * length)
        if op in ("sum", "max", "shift", "broadcast", "cumsum"):
            outer, n, inner, *rest = node.attr
            return Node(op, (first,), shape, (outer, n, inner * length, *rest))
        return self._one_at_a_time(node, varies)

    def _lift_index(self, node: Node, source: Node | None, index: Node) -> Node:
        """With an index per member, address single elements of the flat arrays."""
        inner, length = node.attr, self.length
        flat = reshape(index, (node.args[1].size, 1, length))
        whole = apply("where", apply("equal", apply("floor", flat), flat), flat, -1.0)
        flat = flat if inner == 1 and source is None and node.op == "take" else whole
        if inner > 1:
            flat = flat * inner + graph.constant(np.arange(inner)[:, None])
        if source is not None or node.op == "scatter":
            flat = flat * length + graph.constant(np.arange(length))
        source = self(node.args[0]) if node.op == "scatter" else source or node.args[0]
        return Node(node.op, (source, flat), (*node.shape, length), 1)

    def _lift_product(self, node: Node, left: Node | None, right: Node | None) -> Node:
        (rows, shared), columns, length = node.args[0].shape, node.shape[1], self.length
        shape = (rows, columns, length)
        if left is None and right is not None:
            flat = reshape(right, (shared, columns * length))
            return reshape(graph.matmul(node.args[0], flat), shape)
        assert left is not None
        if right is None and rows == 1:
            flat = reshape(left, (shared, length))
            return reshape(graph.matmul(graph.transpose(node.args[1]), flat), shape)
        right = right or reshape(node.args[1], (shared, columns, 1))
        return graph.reduce("sum", reshape(left, (rows, shared, 1, length)) * right, 1)

    def _one_at_a_time(self, node: Node, varies: list[Node | None]) -> Node:
        args = tuple(graph.placeholder(arg.shape) for arg in node.args)
        rows = {arg: stack for arg, stack in zip(args, varies) if stack is not None}
        closures = {arg: old for arg, old in zip(args, node.args) if arg not in rows}
        state, start = graph.placeholder(node.shape), graph.constant(np.zeros(node.shape))
        (history,) = _loop({state: start}, [rebuild(node, args)], rows, closures, self.length)
        return after_steps(history)


@dataclass(frozen=True, eq=False)
class Body:
    """A loop's step: placeholders, and the next states in terms of them.

    The loop node's arguments are the first states, the rows (step first) and the closed-over
    values. Its value holds each state's history, before the first step and after every step.
    """

    states: tuple[Node, ...]
    rows: tuple[Node, ...]
    closures: tuple[Node, ...]
    next: tuple[Node, ...]
    length: int

    def group(self, args: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        first, second = len(self.states), len(self.states) + len(self.rows)
        return args[:first], args[first:second], args[second:]

    def at_rest(self, args: Sequence[Node], a: Node, b: Node) -> tuple[Node, Node]:
        """Two values of the step at states of zero, with a first axis for the steps.

        `a` gets that axis only if it varies.
        """
        _, rows, closures = self.group(args)
        zeros = {state: graph.constant(np.zeros(state.shape)) for state in self.states}
        a, b = substitute([a, b], zeros | dict(zip(self.closures, closures)))
        stack = Batch(dict(zip(self.rows, map(batch_last, rows))), self.length)
        each = stack.varying(a)
        return batch_first(each) if each else a, batch_first(stack(b))

    def offsets(self) -> list[int]:
        """Where each history starts, and then the end. A gap after each takes overruns."""
        sizes = (state.size * (self.length + 1) + WIDTH for state in self.states)
        return [0, *itertools.accumulate(sizes)]

    def histories(self, packed: Node) -> list[Node]:
        return [
            batch_last(graph.segment(packed, offset, (self.length + 1, *state.shape)))
            for state, offset in zip(self.states, self.offsets())
        ]


def _loop(
    starts: dict[Node, Node],
    following: Sequence[Node],
    rows: dict[Node, Node],
    closures: dict[Node, Node],
    length: int,
) -> list[Node]:
    body = Body(tuple(starts), tuple(rows), tuple(closures), tuple(following), length)
    args = (*starts.values(), *map(batch_first, rows.values()), *closures.values())
    return body.histories(Node("loop", args, (body.offsets()[-1],), body))


def before_steps(history: Node) -> Node:
    return graph.rearrange(history, lambda at: at[..., :-1])


def after_steps(history: Node) -> Node:
    return graph.rearrange(history, lambda at: at[..., 1:])


def _linear(step: Node, state: Node, recurrent: set[Node]) -> tuple[Node, Node] | None:
    """(a, b), which need no state, if the step is a × state + b."""
    forms = {state: (ONE, ZERO)}
    for node in graph.order([step], lambda node: node not in recurrent):
        if node in forms or node not in recurrent:
            forms.setdefault(node, (ZERO, node))
            continue
        parts, op = [forms[arg] for arg in node.args], node.op
        if op in ("add", "subtract", "negative"):
            forms[node] = apply(op, *(a for a, _ in parts)), apply(op, *(b for _, b in parts))
            continue
        if op == "multiply" and node.args[0] not in recurrent:
            parts.reverse()
        if op not in ("multiply", "divide", "gate") or parts[1][0] is not ZERO:
            return None
        (a, b), factor = parts[0], parts[1][1]
        forms[node] = apply(op, a, factor), ZERO if b is ZERO else apply(op, b, factor)
    return forms[step]


def _in_one_pass(
    state: Node, start: Node, step: Node, recurrent: set[Node], stack: Batch
) -> Node | None:
    """The history of a state that a step forgets, adds to or, if a single number, scales."""
    form = _linear(step, state, recurrent)
    if form is None:
        return None
    (factor, term), axis = form, len(state.shape)
    terms = stack(graph.broadcast_to(term, state.shape))
    if factor is ZERO or factor is ONE:
        history = graph.concatenate([reshape(start, (*state.shape, 1)), terms], axis)
        return graph.cumsum(history, axis) if factor is ONE else history
    if state.size != 1:
        return None
    factors, terms = (graph.pack([x]) for x in (stack.varying(factor) or factor, terms))
    return reshape(graph.recurrence(factors, terms, start), (*state.shape, stack.length + 1))


def recur(
    starts: dict[Node, Node], following: Sequence[Node], rows: dict[Node, Node], length: int
) -> list[Node]:
    """The history of each state of a recurrence, of shape (*state, length + 1).

    `starts` maps each state's placeholder to its first value, and `rows` maps other placeholders
    to a value per step. Only the true recurrence runs step by step. Whatever needs no state is
    computed for all steps at once, and so is a state that follows from that linearly.
    """
    if length == 0:
        return [reshape(start, (*start.shape, 1)) for start in starts.values()]
    rows, pending = dict(rows), dict(zip(starts, following))
    histories: dict[Node, Node] = {}
    while pending:
        nodes = graph.order(pending.values(), graph.is_known)
        recurrent, stack = dependents(nodes, pending), Batch(rows, length)
        for state, step in pending.items():
            history = _in_one_pass(state, starts[state], step, recurrent, stack)
            if history is not None:
                histories[state] = history
                rows[state] = before_steps(histories[state])
                del pending[state]
                break
        else:
            outside = dict.fromkeys(
                arg
                for node in nodes
                if node in recurrent
                for arg in node.args
                if arg not in recurrent and arg.op != "literal"
            )
            inside = {node: graph.placeholder(node.shape) for node in (*outside, *pending)}
            per_step = {inside[node]: v for node in outside if (v := stack.varying(node))}
            closures = {inside[node]: node for node in outside if inside[node] not in per_step}
            first = {inside[state]: starts[state] for state in pending}
            steps = substitute(list(pending.values()), inside)
            histories.update(zip(pending, _loop(first, steps, per_step, closures, length)))
            break
    return [histories[state] for state in starts]
