"""Lowering a graph to instructions over one arena, and running them."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from foerster.engine import graph
from foerster.engine.formulas import FORMULAS
from foerster.engine.graph import Node
from foerster.engine.instructions import (
    ADDRESSES,
    FIELDS,
    LOOPING,
    SHORT,
    SINGLE,
    TRIANGULAR,
    Instruction,
    Op,
)
from foerster.engine.interpreter import Clock, Handle, interpreter, map_rows
from foerster.engine.lanes import WIDTH
from foerster.engine.memory import (
    address_of,
    aligned,
    aligned_zeros,
    padded,
    require_memory,
    room_for,
)
from foerster.engine.plan import ELEMENTWISE, Step, plan
from foerster.engine.pool import REGION, Pool

C_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
_OPCODES = {op.name: int(op) for op in Op}
_NANOSECONDS = {  # for each element
    op.name: 0.7 if Op.exp <= op < Op.stop or Op.take <= op < Op.matmul else 0.1 for op in Op
}


class Callout(Protocol):
    """Outside code that a tape calls."""

    holds_gil: bool
    value_only: Callout | None  # the same function without its gradient

    def load(self, failures: list[BaseException]) -> Any:
        """A `C_FUNCTION(input address, output address)`. If it fails, it appends the reason."""


@dataclass(frozen=True)
class Tape:
    """A function from one flat array to another, as plain arrays."""

    code: np.ndarray
    constants: tuple[np.ndarray, ...]
    arena_size: int
    input_size: int
    output_place: int
    output_size: int
    callouts: dict[int, Callout]
    cost: float  # roughly the nanoseconds of a run: from sizes, not a clock, so it can steer draws

    @property
    def holds_gil(self) -> bool:
        """Whether it calls Python, which gains nothing from threads and may not expect them."""
        return any(callout.holds_gil for callout in self.callouts.values())

    def map(self, rows: np.ndarray, key: tuple[int, int] = (0, 0), first: int = 0) -> np.ndarray:
        """The output for each row of inputs. Row r reads step `first + r` of the stream `key`."""
        return Machine(self).map(rows, key, first)


class Machine:
    """A tape with working memory of its own, for one thread."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.failures: list[BaseException] = []
        self.clock = np.zeros(len(Clock._fields), np.int64)
        arena = aligned_zeros(tape.arena_size)
        self.input = arena[: tape.input_size]
        self.output = arena[tape.output_place : tape.output_place + tape.output_size]
        self._code = tape.code.copy()
        base, (regions, offsets) = address_of(arena), np.divmod(tape.code[:, ADDRESSES], REGION)
        starts = np.array([base, *map(address_of, tape.constants)])
        self._code[:, ADDRESSES] = starts[regions] + 8 * offsets
        self._functions = {line: out.load(self.failures) for line, out in tape.callouts.items()}
        for line, function in self._functions.items():
            address = ctypes.cast(function, ctypes.c_void_p).value
            self._code[line, Instruction._fields.index("i")] = address
        self.handle = Handle(
            interpreter().address, address_of(self._code), address_of(self.clock),
            base, base + 8 * tape.output_place, tape.input_size, tape.output_size,
        )  # fmt: skip

    def raise_failure(self) -> None:
        """Raise what a callout raised, if one did."""
        if self.failures:
            failure = self.failures[0]
            self.failures.clear()
            raise failure

    def run(self) -> np.ndarray:
        """Run on `self.input`. The result is overwritten by the next run."""
        interpreter().ctypes(self.handle.code, self.handle.clock)
        self.raise_failure()
        return self.output

    def map(self, rows: np.ndarray, key: tuple[int, int] = (0, 0), first: int = 0) -> np.ndarray:
        """Each row replaces the start of `self.input`; the rest of it stays."""
        if rows.ndim != 2 or rows.shape[1] > self.input.size:
            raise ValueError(f"Expected rows of {self.input.size} numbers, not shape {rows.shape}.")
        results = np.empty((len(rows), self.output.size))
        map_rows(self.handle, np.require(rows, np.float64, ["C", "W"]), results, *key, first)
        self.raise_failure()
        return results

    def map_in_place(self, rows: np.ndarray) -> None:
        """Replace the input at the start of each row by its output."""
        assert rows.shape[1] >= max(self.input.size, self.output.size)
        if self.tape.output_place:  # or the output is the input itself
            map_rows(self.handle, rows, rows, 0, 0, 0)
            self.raise_failure()


class _Assembler:
    """Gives each step a place in the arena, and reuses a place once its value is dead."""

    def __init__(self) -> None:
        self.code: list[int] = []
        self.callouts: dict[int, Callout] = {}
        self.pool = Pool()
        self.free: dict[int, list[int]] = defaultdict(list)
        self.arena_size = self.noises = 0
        self.cost = 0.0
        self.held: int | None = None  # the place whose vector is in the register too

    def emit(
        self, op: str, out: int = 0, *places: int, n: int = 0, i: int = 0, j: int = 0, k: int = 0
    ) -> None:
        name = op
        if 0 < n <= WIDTH and (op, 0) in SHORT:
            form = places.index(self.held) + 1 if self.held in places else 0
            name = SHORT.get((op, form), SHORT[op, 0])
        if op not in LOOPING:
            self.held = out if name != op or op in SINGLE else None
        self.code += _OPCODES[name], out, *(*places, 0, 0, 0)[:3], n, i, j, k
        self.cost += 2 + _NANOSECONDS[op] * n * (i * j if op == "matmul" else 1)

    @property
    def line(self) -> int:
        return len(self.code) // FIELDS

    def copy(self, out: int, source: int, size: int) -> None:
        if size and out != source:
            self.emit("copy", out, source, n=size, i=-1)

    def allocate(self, size: int) -> int:
        room = room_for(size)
        if self.free[room]:
            return self.free[room].pop()
        self.arena_size = aligned(self.arena_size, size) + room
        return self.arena_size - room

    def index(self, node: Node) -> int:
        return self.pool.copy(node, value(node), as_index=True)

    def assemble(self, outputs: Sequence[Node], inputs: dict[Node, int]) -> list[int]:
        """Emit the code for `outputs`, and return their places."""
        steps, results = plan(outputs, inputs)
        reserved = self.reserve(results[0])
        for step in steps:
            if step.op == "known":
                continue
            if step.op == "input":
                step.place = inputs[step.node]
            elif step.op == "view":
                step.place = self.place(step.args[0]) + step.node.attr
            else:
                dying = [dead for dead in step.last_reader_of if dead not in reserved]
                if not step.place and (old := _overwritten(step, dying)):
                    step.place = old.place
                    dying.remove(old)
                step.place = step.place or self.allocate(step.node.size)
                if step.node.size:
                    self.lower(step)
                for dead in dying:
                    self.free[room_for(dead.node.size)].append(dead.place)
        return [self.place(step) for step in results]

    def reserve(self, result: Step) -> set[Step]:
        """Pieces that are whole vectors overrun nothing, so they can be made in their pack."""
        reserved = set()
        if result.op == "pack" and not any(arg.node.size % WIDTH for arg in result.args):
            result.place = place = self.allocate(result.node.size)
            for arg in result.args:
                if arg.op in FORMULAS and arg.node.size and arg not in reserved:
                    arg.place = place
                    reserved.add(arg)
                place += arg.node.size
        return reserved

    def place(self, step: Step) -> int:
        if step.op != "known":
            return step.place
        array = value(step.node)
        return (array.flags.c_contiguous and self.pool.borrow(array)) or self.pool.copy(
            step.node, array
        )

    def lower(self, step: Step) -> None:
        op, node, out = step.op, step.node, step.place
        if op in ("take", "scatter"):
            self.lower_indexing(step)
        elif op == "matmul":
            self.lower_product(step)
        elif op in ELEMENTWISE:
            i, j, k, *_ = *[-(arg.node.size != 1) for arg in step.args], 0, 0
            self.emit(op, out, *map(self.place, step.args), n=node.size, i=i, j=j, k=k)
        else:
            self.lower_structure(step, [self.place(arg) for arg in step.args])
        if node.size == 1 and op not in _FILLS_A_VECTOR:
            self.emit("splat", out, out)

    def lower_structure(self, step: Step, places: list[int]) -> None:
        op, node, out = step.op, step.node, step.place
        if op == "segment":
            self.emit("splat", out, places[0] + node.attr)
        elif op == "pack":
            for arg, place in zip(step.args, places):
                self.copy(out, place, arg.node.size)
                out += arg.node.size
        elif op in SINGLE:
            self.emit(op, out, *places, n=step.args[0].node.size)
        elif op in ("sum", "max", "shift", "broadcast", "cumsum"):
            outer, n, inner, *backwards = node.attr
            op = "max" if op == "shift" else op
            self.emit(op, out, places[0], n=n, i=outer, j=inner, k=any(backwards))
        elif op == "transpose":
            index = graph.constant(np.arange(node.size).reshape(node.shape[::-1]).T)
            self.emit("take", out, places[0], self.index(index), n=node.size)
        elif op == "recurrence":
            self.emit(op, out, *places, n=node.size - 1, i=-(node.args[0].size > 1), k=node.attr)
        elif op in ("log_recurrence", "log_recurrence_slopes"):
            steps, states, stride = node.attr
            self.emit(op, out, *places, n=steps, i=states, j=stride)
            self.cost += steps * (10 + states * padded(states) // 2)
        elif op in TRIANGULAR:
            self.emit(op, out, *places, n=node.shape[0], i=node.shape[1])
            self.cost += 0.03 * node.size * node.shape[0]
        elif op in ("uniform", "normal"):
            self.emit(op, out, n=node.size, i=self.noises)
            self.noises += 1
        elif op == "call":
            self.callouts[self.line] = node.attr
            self.cost += 5000
            self.emit(op, out, places[0])
        else:
            self.lower_loop(node, out, places)

    def lower_product(self, step: Step) -> None:
        """The matrix beside a vector may be a block of a large one, with rows `stride` apart."""
        (rows, shared), columns = step.node.args[0].shape, step.node.shape[1]
        side, stride, borrowed = int(columns > 1), columns if columns > 1 else shared, None
        if step.args[side].op == "known" and (rows == 1 or columns == 1):
            matrix = value(step.node.args[side])
            if matrix.strides[1] == 8 and (borrowed := self.pool.borrow(matrix)):
                stride = matrix.strides[0] // 8
        places = [
            borrowed if borrowed and at == side else self.place(x) for at, x in enumerate(step.args)
        ]
        self.emit("matmul", step.place, *places, i=rows, n=shared, j=columns, k=stride)

    def lower_indexing(self, step: Step) -> None:
        (source, index), inner = step.args, step.node.attr
        rows = (source if step.op == "take" else step).node.size // max(inner, 1)
        op, n = step.op, index.node.size
        if inner == 1 and rows < 2**31 and known_index(index.node, rows):
            positions = self.index(index.node)
        else:
            op, positions = f"{op}_checked", self.place(index)
        self.emit(op, step.place, self.place(source), positions, n=n, i=rows, j=inner)

    def lower_loop(self, node: Node, out: int, places: list[int]) -> None:
        body, counter = node.attr, self.allocate(1)
        starts, rows, closures = body.group(places)
        histories = [out + offset for offset in body.offsets()[:-1]]
        inputs = {x: self.allocate(x.size) for x in (*body.states, *body.rows)}
        for state, history, start in zip(body.states, histories, starts):
            self.copy(history, start, state.size)
        self.emit("enter_loop", 0, 0, counter)
        # One state goes round by a copy, and so in the register if it is short.
        carried = body.states[-1]
        self.copy(inputs[carried], starts[-1], carried.size)
        top, before, held = self.line, self.cost, self.held
        for row, source in zip(inputs, (*histories, *rows)):
            if row is not carried:
                op = "read_number" if row.size == 1 else "read_row"
                self.emit(op, inputs[row], source, counter, n=row.size)
        self.held = held if held == inputs[carried] else None
        results = self.assemble(body.next, inputs | dict(zip(body.closures, closures)))
        for state, history, result in zip(body.states, histories, results):
            self.emit("write_row", history + state.size, result, counter, n=state.size)
        self.emit("copy", inputs[carried], results[-1], n=carried.size, i=-1)
        self.emit("repeat_loop", 0, 0, counter, n=body.length, i=self.line - top)
        self.cost += (self.cost - before) * body.length


def _overwritten(step: Step, dying: list[Step]) -> Step | None:
    """An operand whose place a long result can take, which halves the traffic to the cache."""
    if step.op not in FORMULAS or step.node.size <= WIDTH:
        return None
    return next((x for x in dying if x in step.args and x.node.size == step.node.size), None)


_FILLS_A_VECTOR = {*FORMULAS, *SINGLE, "segment"}


@graph.building()
def lower(source: Node, output: Node) -> Tape:
    """The tape that computes `output` from the placeholder `source`."""
    assembler = _Assembler()
    assembler.allocate(source.size)
    if source.size == 1:
        assembler.emit("splat", 0, 0)
    (place,) = assembler.assemble([output], {source: 0})
    if place >= REGION:
        place, pooled = assembler.allocate(output.size), place
        assembler.copy(place, pooled, output.size)
    assembler.emit("stop")
    require_memory(assembler.arena_size + assembler.pool.size, "The model's arrays")
    code = np.array(assembler.code, np.int64).reshape(-1, FIELDS)
    sizes = assembler.arena_size, source.size, place, output.size
    return Tape(code, assembler.pool.regions(), *sizes, assembler.callouts, assembler.cost)


# Known nodes are evaluated on demand: by NumPy where it is exact, else by the tape's own kernels.


def known_index(index: Node, length: int) -> bool:
    """Whether an index is known, and surely in range."""
    if not index.known:
        return False
    at = value(index)
    is_whole = index.op == "groups" or (at == np.floor(at)).all()
    return not at.size or bool(is_whole and at.min() >= 0 and at.max() < length)


def _take(node: Node, x: np.ndarray, index: np.ndarray) -> np.ndarray | None:
    rows = x.reshape(-1, node.attr) if x.size else x
    valid = x.size and known_index(node.args[1], len(rows))
    return rows[index.astype(np.intp)] if valid else None


_EXACT_UFUNCS = (
    "add", "subtract", "multiply", "divide", "negative", "square", "reciprocal", "absolute",
    "sqrt", "maximum", "minimum", "less", "less_equal", "equal", "not_equal", "floor", "where",
)  # fmt: skip
_MOVES: dict[str, Callable[..., Any]] = {
    "reshape": lambda node, x: x,
    "transpose": lambda node, x: x.T,
    "segment": lambda node, x: (x.ravel() if x.flags.c_contiguous else x.flat)[
        node.attr : node.attr + node.size
    ],
    "pack": lambda node, *pieces: np.concatenate([piece.ravel() for piece in pieces]),
    "broadcast": lambda node, x: np.broadcast_to(
        x.reshape(node.attr[0], 1, node.attr[2]), node.attr
    ),
    "take": _take,
    "data": lambda node: node.attr.numbers(),
}


def _run_one(node: Node, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """One operation, on the tape."""
    source = graph.placeholder((sum(array.size for array in arrays),))
    args = tuple(graph.split(source, [array.shape for array in arrays]))
    machine = Machine(lower(source, Node(node.op, args, node.shape, node.attr)))
    np.concatenate([array.ravel() for array in arrays], out=machine.input)
    return machine.run().copy()


def _run_elementwise(op: str, size: int, arrays: Sequence[np.ndarray]) -> np.ndarray:
    room = room_for(size)
    arena = np.zeros((len(arrays) + 1, room))
    for row, array in zip(arena[1:], arrays):
        row[:size] = array.ravel()
    places = [address_of(arena) + 8 * room * min(row, len(arrays)) for row in range(4)]
    code = np.array([(_OPCODES[op], *places, size, -1, -1, -1), Instruction(Op.stop)], np.int64)
    interpreter().ctypes(address_of(code), 0)
    return arena[0, :size].copy()


@lru_cache(maxsize=1024)
def _run_on_numbers(op: str, *numbers: float) -> np.ndarray:
    return _run_elementwise(op, 1, [np.array(number) for number in numbers])


def _evaluate(node: Node, arrays: list[np.ndarray]) -> np.ndarray:
    if node.op in _EXACT_UFUNCS:
        return np.asarray(getattr(np, node.op)(*arrays), np.float64)
    if node.op in ELEMENTWISE:
        if node.size == 1:
            return _run_on_numbers(node.op, *[array.item() for array in arrays])
        return _run_elementwise(node.op, node.size, arrays)
    moved = _MOVES[node.op](node, *arrays) if node.op in _MOVES else None
    return _run_one(node, arrays) if moved is None else moved


def value(node: Node) -> np.ndarray:
    """The value of a known node."""
    if node.cached is None:
        assert node.known
        with np.errstate(all="ignore"):
            for part in graph.order([node], lambda part: part.cached is not None):
                if part.cached is None:
                    found = _evaluate(part, [arg.cached for arg in part.args])
                    part.cached = found if found.shape == part.shape else found.reshape(part.shape)
    return node.cached
