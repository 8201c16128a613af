"""A DataFrame as a model sees it, and the walk over a bound argument's leaves."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from foerster.engine.array.functions import broadcast_to, stack
from foerster.engine.array.traced import Array
from foerster.model.labels import Labels


class Table(Array):
    """A DataFrame: columns by name, and a matrix wherever it is used as an array.

    Whether a write to a column or to the matrix reaches the table depends on the library and its
    version, so the table only ever hands out arrays that may be views.
    """

    has_views, ndim = False, 2
    size = property(lambda self: self._length * len(self.columns))  # type: ignore[assignment]

    def __init__(self, columns: dict[Any, Any], length: int) -> None:
        self.columns, self._length = columns, length
        self.kind, self.axes = "f", None

    @property
    def node(self) -> Any:  # type: ignore[override]
        for part in (self, *self.columns.values()):
            if isinstance(part, Array):
                part.require_current()
        if "_matrix" not in vars(self):
            self._matrix = stack([*self.columns.values()]).T.node
        return self._matrix

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return self._length, len(self.columns)

    def __getitem__(self, key: Any) -> Any:
        self.require_current()
        if isinstance(key, (list, Labels)):
            return Table({name: self[name] for name in key}, self._length)
        if isinstance(key, (str, int, np.integer)):
            if key not in self.columns:
                raise ValueError(f"There is no column {key!r}, only {list(self.columns)}.")
            column = self.columns[key]
            return column.copy().sharing(column) if isinstance(column, Array) else column
        if isinstance(key, slice) or (isinstance(key, Array) and key.kind == "b" and key.ndim == 1):
            rows = {name: self[name][key] for name in self.columns}
            return Table(rows, len(next(iter(rows.values()))))
        return super().__getitem__(key)

    def __getattr__(self, name: str) -> Any:
        if name in (columns := vars(self).get("columns", {})):
            return self[name]
        try:
            return super().__getattr__(name)
        except AttributeError as error:
            raise AttributeError(
                f"There is no column {name!r}, only {list(columns)}. {error}"
            ) from None

    def __setattr__(self, name: str, new: Any) -> None:
        is_column = name in vars(self).get("columns", {}) and isinstance(new, Array)
        (self.__setitem__ if is_column else super().__setattr__)(name, new)

    def __setitem__(self, name: Any, column: Any) -> None:
        if not isinstance(name, (str, int, np.integer)):
            raise TypeError(f"Assign to one column of a table at a time, not to {name!r:.60}.")
        self.columns[name] = broadcast_to(column, (self._length,))
        vars(self).pop("_matrix", None)

    def overwrite(self, result: Array) -> Table:
        for name, column in zip(list(self.columns), broadcast_to(result, self.shape).T):
            self[name] = column
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(self.columns)

    def copy(self) -> Table:
        return unshared(self)

    __copy__ = copy

    def __reduce__(self) -> tuple[type[Table], tuple[dict[Any, Any], int]]:
        """It pickles by column, since a table that holds text has no matrix."""
        return Table, (self.columns, self._length)

    def to_numpy(self, dtype: Any = None) -> Array:
        return Array(self.node).sharing(self)

    values = iloc = property(to_numpy)

    def __contains__(self, name: Any) -> bool:
        return name in self.columns


def _by_column(name: str) -> Callable[..., Any]:
    return lambda self, axis=0, **options: getattr(np, name)(self.values, axis, **options)


for _name in ("sum", "mean", "median", "std", "var", "min", "max", "cumsum"):  # as pandas does
    setattr(Table, _name, _by_column(_name))


def map_leaves(how: Callable[[str, Any], Any], name: str, bound: Any) -> Any:
    """A bound argument, with `how(name, leaf)` for each leaf. Names are written as `df['x']`."""
    if isinstance(bound, Table):
        bound.require_current()
        columns = map_leaves(how, name, bound.columns)
        columns = {key: x for key, x in columns.items() if x is not None}
        return Table(columns, next((len(x) for x in columns.values() if np.ndim(x)), len(bound)))
    if type(bound) is dict:
        return {key: map_leaves(how, f"{name}[{key!r}]", x) for key, x in bound.items()}
    if isinstance(bound, tuple) and hasattr(bound, "_make"):
        fields = zip(bound._fields, bound)  # type: ignore[attr-defined]
        return bound._make(map_leaves(how, f"{name}.{key}", x) for key, x in fields)
    if type(bound) in (list, tuple):
        return type(bound)(map_leaves(how, f"{name}[{i}]", x) for i, x in enumerate(bound))
    return how(name, bound)


def unshared(bound: Any) -> Any:
    """A copy of a bound argument, since a model's writes must not reach its next run."""
    return map_leaves(lambda _, x: x.copy() if type(x) is Array else x, "", bound)
