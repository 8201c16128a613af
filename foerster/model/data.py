"""Binding a model's arguments: whatever holds the data, the model sees positional copies."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from foerster.engine.array import Array, as_array, data, with_gaps_as_nan
from foerster.engine.functions import broadcast_to, stack


class Labels:
    """A column that is not numbers: text, dates or a categorical. `fo.groups` reads it."""

    is_argument = True  # a categorical of numbers is data, not a constant
    __array_priority__ = 5000
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, name: str, raw: np.ndarray, categories: list[Any] | None = None) -> None:
        self.name, self.raw, self.categories, self.shape = name, raw, categories, raw.shape
        self.ndim, self.size = raw.ndim, raw.size

    def __len__(self) -> int:
        return len(self.raw)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.raw)

    def __getitem__(self, key: Any) -> Any:
        part = self.raw[np.asarray(key) if isinstance(key, Array) else key]
        return Labels(self.name, part, self.categories) if isinstance(part, np.ndarray) else part

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if dtype is not None and np.dtype(dtype).kind in "fiub":
            return np.asarray(as_array(self), dtype)
        return np.array(self.raw, dtype)

    def compare(self, how: Callable[[Any, Any], Any], other: Any) -> Array:
        """True or false for each row, and NaN where its label is missing."""
        present, ours = self.raw == self.raw, self.raw
        theirs = np.broadcast_to(
            np.asarray(other, ours.dtype if ours.dtype.kind == "M" else object), ours.shape
        )
        ours, theirs = ours[present], theirs[present]
        if self.categories is not None and how not in (operator.eq, operator.ne):
            rank = np.vectorize(self.categories.index, [np.int64])
            ours, theirs = rank(ours), rank(theirs)
        result = np.zeros(self.shape, np.bool_) if present.all() else np.full(self.shape, np.nan)
        result[present] = how(ours, theirs)
        return data(self.name, result)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        # This refuses text by name, and lets a categorical of numbers act as those numbers.
        return getattr(ufunc, method)(*map(as_array, args), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self if name == "values" else getattr(as_array(self), name)


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Labels, _method, lambda self, x, m=_method: getattr(as_array(self), m)(x))
for _how in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
    setattr(Labels, f"__{_how.__name__}__", lambda self, x, how=_how: self.compare(how, x))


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
        return self[name] if name in vars(self).get("columns", {}) else super().__getattr__(name)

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
        self.require_current()
        return Table(unshared(self.columns), self._length)

    __copy__ = copy

    def to_numpy(self, dtype: Any = None) -> Array:
        return Array(self.node).sharing(self)

    values = iloc = property(to_numpy)

    def __contains__(self, name: Any) -> bool:
        return name in self.columns


def _by_column(name: str) -> Callable[..., Any]:
    return lambda self, axis=0, **options: getattr(np, name)(self.values, axis, **options)


for _name in ("sum", "mean", "median", "std", "var", "min", "max", "cumsum"):  # as pandas does
    setattr(Table, _name, _by_column(_name))


def unshared(bound: Any) -> Any:
    """A model may assign into its arguments, and that must not reach its next run."""
    if type(bound) is dict:
        return {key: unshared(item) for key, item in bound.items()}
    if isinstance(bound, (list, tuple)):
        return getattr(bound, "_make", type(bound))(map(unshared, bound))
    return bound.copy() if type(bound) in (Array, Table) else bound


def _column(name: str, raw: np.ndarray) -> Array | Labels:
    raw = with_gaps_as_nan(raw)
    return data(name, raw) if raw.dtype.kind in "fiub" else Labels(name, raw.copy())


def _table(name: str, given: Any, keys: list[Any]) -> Table:
    if len(set(keys)) < len(keys):
        raise ValueError(f"The columns of {name} need distinct names, but are {keys}.")
    return Table({key: bind(f"{name}[{key!r}]", given[key]) for key in keys}, len(given))


def bind(name: str, given: Any) -> Any:
    """A copy of one argument, as the model will see it. Anything but an array is left alone."""
    if isinstance(given, (Array, Labels, str, bytes, np.generic)):
        return given
    if isinstance(given, dict):
        return {key: bind(f"{name}[{key!r}]", item) for key, item in given.items()}
    if isinstance(given, np.ma.MaskedArray):
        if given.dtype.kind not in "fiub":
            return _column(name, np.array(given.tolist(), object))
        mask = np.ma.getmaskarray(given).copy()
        return data(name, given.data, mask if mask.any() else None)
    if hasattr(given, "columns") and hasattr(given, "__array__"):
        return _table(name, given, list(given.columns))
    if isinstance(given, np.ndarray) and given.dtype.names:
        return _table(name, given, list(given.dtype.names))
    if hasattr(getattr(given, "dtype", None), "categories"):
        raw = np.fromiter((np.nan if x is None else x for x in given), object, len(given))
        return Labels(name, raw, list(given.dtype.categories))
    if hasattr(given, "_make") and isinstance(given, tuple):
        return given._make(bind(f"{name}.{key}", x) for key, x in given._asdict().items())  # type: ignore[attr-defined]
    if isinstance(given, (list, tuple, range)):
        if any(isinstance(item, np.ma.MaskedArray) for item in given):
            return bind(name, np.ma.stack([np.ma.asarray(item, np.float64) for item in given]))
        try:
            raw = np.array(given)
        except ValueError:  # ragged
            return [bind(f"{name}[{i}]", item) for i, item in enumerate(given)]
        if raw.dtype.kind == "O" and any(callable(x) or isinstance(x, dict) for x in given):
            return [bind(f"{name}[{i}]", item) for i, item in enumerate(given)]
        return _column(name, np.array(given, object) if raw.dtype.kind in "US" else raw)
    return _column(name, np.asarray(given)) if hasattr(given, "__array__") else given
