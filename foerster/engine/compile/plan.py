"""From a graph to a list of steps: shared, fused, and marked with where each value dies."""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence

from foerster.engine import graph
from foerster.engine.graph import Node
from foerster.engine.native.lanes import WIDTH
from foerster.engine.vm.formulas import FORMULAS
from foerster.engine.vm.instructions import ITERATIVE
from foerster.engine.vm.log_totals import SPLITS

ELEMENTWISE = frozenset((*FORMULAS, *ITERATIVE))
_LONG, _CACHED = 512, 50_000  # in numbers: a long array, and what the caches hold with ease
_UNIQUE = ("known", "input", "uniform", "normal")


class Step:
    """One instruction's worth of work. A "view" is part of another step's array."""

    __slots__ = ("args", "last_reader_of", "node", "op", "place", "readers")

    def __init__(self, op: str, args: tuple[Step, ...], node: Node) -> None:
        self.op, self.args, self.node = op, args, node
        self.readers = self.place = 0
        self.last_reader_of: list[Step] = []

    def owner(self) -> Step:
        return self.args[0].owner() if self.op == "view" else self


def _share(outputs: Sequence[Node], inputs: Container[Node]) -> tuple[list[Step], list[Step]]:
    """A step per distinct computation."""
    step_of: dict[Node, Step] = {}
    distinct: dict[object, Step] = {}
    for node in graph.order(outputs, graph.is_known):
        op = "known" if node.known else node.op
        if op == "reshape":
            step_of[node] = step_of[node.args[0]]
            continue
        if op == "input" and node not in inputs:
            raise ValueError(
                "A traced value was used outside the model run, or the fo.scan step, that made "
                "it. Return it from the step as part of the state."
            )
        op = "view" if op == "segment" and node.size != 1 else op
        args = () if op in _UNIQUE else tuple([step_of[arg] for arg in node.args])
        is_unique = op in _UNIQUE and node.op != "literal"
        key = node if is_unique else (op, args, node.attr, node.shape)
        step = distinct.get(key)
        if step is None:
            step = distinct[key] = Step(op, args, node)
            for arg in args:
                arg.readers += 1
        step_of[node] = step
    results = [step_of[node] for node in outputs]
    for step in results:
        step.readers += 1
    return list(distinct.values()), results


def _factors(step: Step, size: int) -> tuple[Step, ...]:
    """The two factors of a product of this size that nothing else reads."""
    if step.readers != 1 or step.node.size != size:
        return ()
    return step.args if step.op == "multiply" else step.args * 2 if step.op == "square" else ()


def _fused_sum(terms: Step) -> tuple[str, tuple[Step, ...]]:
    size = terms.node.size

    def are_whole(steps: Sequence[Step]) -> bool:
        return bool(steps) and all(step.node.size == size for step in steps)

    if are_whole(factors := _factors(terms, size)):
        return "dot", factors
    if terms.readers == 1 and size > 2 * WIDTH and are_whole(terms.args):
        if terms.op in SPLITS:
            return f"total_{terms.op}", terms.args
        if terms.op == "gate":
            factors = _factors(terms.args[1], size)
            if are_whole(factors):
                return "gated_dot", (terms.args[0], *factors)
            return "gated_total", terms.args
    return "total", (terms,)


def _fuse(step: Step) -> None:
    """Fold a step into the only one that reads it."""
    if step.op == "add" or step.op == "subtract":
        left, right = step.args
        if factors := _factors(right, step.node.size):
            step.op = "multiply_add" if step.op == "add" else "subtract_product"
            step.args = (*factors, left)
        elif factors := _factors(left, step.node.size):
            step.op = "multiply_add" if step.op == "add" else "multiply_subtract"
            step.args = (*factors, right)
    elif step.op == "multiply":
        for first, last in (step.args, step.args[::-1]):
            if factors := _factors(first, step.node.size):
                step.op, step.args = "multiply_three", (*factors, last)
                break
    elif step.op == "pack":
        inside = (arg.args if arg.op == "pack" and arg.readers == 1 else [arg] for arg in step.args)
        step.args = tuple(itertools.chain.from_iterable(inside))
    elif step.op == "exp" and (factors := _factors(step.args[0], step.node.size)):
        step.op, step.args = "exp_product", factors
    elif step.op == "segment" and step.node.attr == 0 and step.args[0].op == "call":
        call = step.args[0]  # if nothing reads its gradient, a cheaper function may do
        if call.readers == 1 and call.node.attr.value_only is not None:
            call.node = graph.call(call.node.attr.value_only, call.node.args[0], 1)
    elif step.op == "sum" and step.node.size == 1:
        step.op, step.args = _fused_sum(step.args[0])


def _hurry(steps: list[Step]) -> list[Step]:
    """Reorder, so that whatever reads a long array runs while that is still in cache."""
    readers: dict[Step, list[Step]] = {step: [] for step in steps}
    waiting = {step: len(step.args) for step in steps}
    after_long: set[Step] = set()
    for step in steps:
        for arg in step.args:
            readers[arg].append(step)
            if arg in after_long:
                after_long.add(step)
        if step.node.size >= _LONG and step.args:
            after_long.add(step)
    ordered = []
    for first in sorted(steps, key=after_long.__contains__):
        ready = [first] if waiting[first] == 0 else []
        while ready:
            step = ready.pop()
            ordered.append(step)
            waiting[step] = -1
            for reader in readers[step][::-1]:
                waiting[reader] -= 1
                if waiting[reader] == 0 and step in after_long:
                    ready.append(reader)
    return ordered


def _interleave(steps: list[Step]) -> list[Step]:
    """Reorder by depth, so that neighbours are independent and the CPU can overlap them."""
    depths: dict[Step, int] = {}
    for step in steps:
        depths[step] = 1 + max(map(depths.__getitem__, step.args), default=0)
    return sorted(steps, key=depths.__getitem__)


def plan(outputs: Sequence[Node], inputs: Container[Node]) -> tuple[list[Step], list[Step]]:
    """The steps to run, in order, and those that hold the outputs."""
    steps, results = _share(outputs, inputs)
    needed, kept = set(results), []
    for step in reversed(steps):
        if step in needed:
            _fuse(step)
            kept.append(step)
            needed.update(step.args)
    kept.reverse()
    in_long_arrays = sum(step.node.size for step in kept if step.node.size >= _LONG)
    kept = _hurry(kept) if in_long_arrays > _CACHED else _interleave(kept)
    live = {step.owner() for step in results}
    for step in reversed(kept):
        for arg in step.args if step.op != "view" else ():
            owner = arg.owner()
            if owner not in live and owner.op != "known" and owner.op != "input":
                live.add(owner)
                step.last_reader_of.append(owner)
    return kept, results
