"""In-place writes to traced arrays, which reach their views as they would in NumPy.

Nodes never change. A write gives the array that owns the memory a new node, and each view reads
itself from its owner again when it is next used. Where NumPy's answer would depend on the layout of
memory, a write to one array makes the others unusable.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from foerster.engine import graph
from foerster.engine.array.context import TracingError, tracer
from foerster.engine.graph import Node
from foerster.engine.graph.values import value

# Data that are written to in parts smaller than this share are held as numbers, not as a formula,
# so that a loop of assignments takes linear time.
_SMALL_PART = 1 / 16
_ASSIGNED = "out[i] = ..."


def common_kind(kinds: Iterable[str]) -> str:
    """The kind that can hold all of these, as NumPy promotes them."""
    return min(kinds, key="fib".index)


class Loan(NamedTuple):
    """The plain array that `np.asarray` got, and what it held then."""

    array: np.ndarray
    node: Node

    def require_unchanged(self) -> None:
        if not np.array_equal(self.array, value(self.node), equal_nan=True):
            raise TracingError(
                "The model writes to np.asarray(x) and goes on using x, which cannot follow that "
                "write. Write to x itself, or to the copy np.array(x)."
            )


class Memory:
    """What the arrays that share memory, or may do, have in common."""

    def __init__(self) -> None:
        self.version = 0
        self.readers: list[weakref.ref[Shared]] = []  # those that hold a node now
        self.loans: list[Loan] = []

    def interrupt(self) -> None:
        """Make the next use of each array go through `Shared.refresh`."""
        for reference in self.readers:
            if (reader := reference()) is not None and "node" in vars(reader):
                reader._held = vars(reader).pop("node")
                if reader._owner is not None:
                    del reader.kind
        self.readers.clear()

    def recall_loans(self) -> None:
        """Refuse a write while a plain array that shares this memory is still in use."""
        watched = getattr(tracer.get(), "loans", {})
        while self.loans:
            self.loans[-1].require_unchanged()
            watched.pop(id(self.loans[-1]), None)
            if weakref.ref(self.loans.pop().array)() is not None:
                raise TracingError(
                    "The model writes to x while it holds np.asarray(x), which cannot follow that "
                    "write. Take the copy np.array(x), or write x = x + ... in place of x += ..."
                )


class Shared:
    """A node that a write can replace. `kind` is "f", "i" or "b", as NumPy's dtype would be."""

    node: Node
    kind: str
    shape: graph.Shape
    has_views = True
    _held: Node  # the node, while `Memory.interrupt` withholds it
    _memory: Memory | None = None
    _owner: Shared | None = None
    _steps: Any = None  # from the owner to this view, as pairs (earlier steps, function)
    _version = 0
    _draft: tuple[np.ndarray, Node] | None = None  # assigned numbers, and what they depend on

    def _shared_memory(self) -> Memory:
        if self._memory is None:
            self._memory = Memory()
            self._memory.readers.append(weakref.ref(self))
        return self._memory

    def sharing(self, source: Shared, how: Callable[[Any], Any] | None = None) -> Self:
        """This new array as the view `how(source)` or, without `how`, as perhaps a view of it."""
        self._memory = memory = source._shared_memory()
        memory.readers.append(weakref.ref(self))
        self._version = memory.version
        if how is not None and source.has_views:
            self._owner, self._steps = source.owner, (source._steps, how)
        return self

    @property
    def owner(self) -> Shared:
        return self if self._owner is None else self._owner

    def _view_of(self, whole: Any) -> Any:
        """The part of `whole`, which stands for the owner, that this array is."""
        functions, steps = [], self._steps
        while steps is not None:
            steps, function = steps
            functions.append(function)
        for function in reversed(functions):
            whole = function(whole)
        return whole

    def drafted(self, key: Any = ...) -> Node | None:
        """`self[key]`, if the owner is held as numbers."""
        if self.owner._draft is None:
            return None
        self.require_current()
        numbers, origin = self.owner._draft
        part = np.array(self._view_of(numbers)[key], order="C")
        return graph.with_value("host", part, (origin,), _ASSIGNED)

    def require_current(self) -> None:
        if self._memory is not None and self.owner._version != self._memory.version:
            raise TracingError(
                "The model uses an array after writing to another that may share its memory, as a "
                "table and its columns may, or a matrix and its .ravel(). NumPy's result would "
                "depend on how the data are stored. Write to a .copy(), or to the array itself."
            )

    def refresh(self) -> None:
        """Give this array its node again, after a write or a loan."""
        self.require_current()
        memory = self._shared_memory()
        getattr(tracer.get(), "loans", {}).update({id(loan): loan for loan in memory.loans})
        self.kind = self.owner.kind
        is_owner = self._owner is None
        self.node = self.drafted() or (self._held if is_owner else self._view_of(self.owner).node)
        memory.readers.append(weakref.ref(self))

    def lend(self, array: np.ndarray) -> np.ndarray:
        """`array`, which holds these values and in NumPy would share their memory."""
        if hasattr(tracer.get(), "loans"):
            self._shared_memory().loans.append(Loan(array, self.node))
            self._shared_memory().interrupt()
        return array

    def write(self, new: Shared, key: Any = ..., indexes: tuple[Node, ...] = ()) -> None:
        """`self[key] = new`. The key holds plain arrays, which are the values of `indexes`."""
        owner, memory, source = self.owner, self._shared_memory(), new.node
        self.require_current()
        kind, size = common_kind([owner.kind, new.kind]), math.prod(owner.shape)
        is_whole = self is owner and key is ...
        is_small = indexes or np.broadcast_to(0, self.shape)[key].size < _SMALL_PART * size
        is_drafted = is_small and source.known and bool(owner._draft or owner.node.known)
        if hasattr(model := tracer.get(), "note_write"):
            model.note_write(owner, 0 if is_whole or is_drafted else size)
        memory.recall_loans()
        if is_drafted:
            numbers, origin = owner._draft or (value(owner.node).copy(), owner.node)
            self._view_of(numbers)[key] = value(source)
            origin = graph.with_value("host", np.zeros(()), (origin, source, *indexes), _ASSIGNED)
            memory.interrupt()
            owner._draft = numbers, origin
        else:
            fits = is_whole and source.shape == self.shape
            node = source if fits else self._overwritten(key, source)
            memory.interrupt()
            owner._held, owner._draft = node, None
        memory.version += 1
        owner._version, owner.kind = memory.version, kind

    def _overwritten(self, key: Any, source: Node) -> Node:
        """The owner's formula with `source` in the place of `self[key]`."""
        places = np.full(self.owner.shape, -1)
        self._view_of(places)[key] = np.arange(source.size).reshape(source.shape)
        if (is_kept := places < 0).all():
            return self.owner.node
        if source.size > 1 or not is_kept.any():
            source = graph.pick(source, np.maximum(places, 0))
        if not is_kept.any():
            return source
        source = graph.reshape(source, ()) if source.size == 1 else source
        return graph.apply("where", graph.constant(is_kept), self.owner.node, source)

    def __getstate__(self) -> dict[str, Any]:
        """A copy shares no memory."""
        return {"node": self.node} | {k: x for k, x in vars(self).items() if not hasattr(Shared, k)}
