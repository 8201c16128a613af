"""Binding a model's arguments: whatever holds the data, the model sees positional copies."""

from __future__ import annotations

import operator
import unicodedata
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from foerster.engine.array.functions import broadcast_to, stack
from foerster.engine.array.traced import Array, as_array, data, with_gaps_as_nan

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\ufeff"))  # a space of no width, and a byte order mark
_ROW_NAMES = "_row_names"  # where a bound Series keeps an index of text


def tidy(label: Any) -> Any:
    """Text without stray spaces, and with its accents written in one way. Blanks stay."""
    if not isinstance(label, str):
        return label
    return unicodedata.normalize("NFC", " ".join(label.translate(_INVISIBLE).split())) or label


def _tidied(raw: np.ndarray) -> np.ndarray:
    if raw.dtype.kind not in "OU":
        return raw
    items = raw.ravel().tolist()
    changed = {x: tidy(x) for x in set(items) if isinstance(x, str) and tidy(x) != x}
    if not changed:
        return raw
    return np.fromiter((changed.get(x, x) for x in items), object, raw.size).reshape(raw.shape)


def folded(label: str) -> str:
    """Text without its case, the width of its letters, or a final full stop."""
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".")


def refuse_twins(name: str, labels: Collection[Any], others: Collection[Any]) -> None:
    """Refuse one of `labels` that differs from one of `others` only in what `folded` drops.

    That is a slip in "Aitkin" and a fact in the genotype "Aa", so only the user can tell.
    """
    cases: dict[str, list[str]] = {}
    for other in sorted(x for x in others if isinstance(x, str)):
        cases.setdefault(folded(other), []).append(other)
    for label in sorted(x for x in labels if isinstance(x, str)):
        if twins := [x for x in cases.get(folded(label), ()) if x != label]:
            raise ValueError(
                f"The labels {label!r} and {twins[0]!r} of {name} differ only in case, or in how "
                "they are typed. Write them the same way, as by .str.upper(). If they do differ, "
                "declare each of them in an ordered categorical, or in a polars Enum."
            )


class Labels:
    """A column that is not numbers: text, dates or a categorical. `fo.groups` reads it."""

    is_argument = True  # a categorical of numbers is data, not a constant
    __array_priority__ = 5000
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self,
        name: str,
        raw: np.ndarray,
        categories: list[Any] | None = None,
        is_ordered: bool = False,
    ) -> None:
        self.name, self.raw, self.categories, self.shape = name, raw, categories, raw.shape
        self.ndim, self.size, self.is_ordered = raw.ndim, raw.size, is_ordered

    def __len__(self) -> int:
        return len(self.raw)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.raw)

    def __getitem__(self, key: Any) -> Any:
        part = self.raw[np.asarray(key) if isinstance(key, Array) else key]
        if not isinstance(part, np.ndarray):
            return part
        return Labels(self.name, part, self.categories, self.is_ordered)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if dtype is not None and np.dtype(dtype).kind in "fiub":
            return np.asarray(as_array(self), dtype)
        return np.array(self.raw, dtype)

    def compare(self, how: Callable[[Any, Any], Any], other: Any) -> Array:
        """True or false for each row, and NaN where a label is missing."""
        ours = _tidied(self.raw)
        theirs = _tidied(np.asarray(other, ours.dtype if ours.dtype.kind == "M" else object))
        if not self.is_ordered and ours.dtype.kind in "OU":
            refuse_twins(self.name, set(theirs.ravel().tolist()), set(ours.ravel().tolist()))
        present = ours == ours
        if how is not np.isin:
            theirs = np.broadcast_to(theirs, ours.shape)
            present &= theirs == theirs
            theirs = theirs[present]
        ours = ours[present]
        if self.categories is not None and how not in (operator.eq, operator.ne, np.isin):
            ours, theirs = self._ranks(ours), self._ranks(theirs)
        result = np.zeros(self.shape, np.bool_) if present.all() else np.full(self.shape, np.nan)
        result[present] = how(ours, theirs)
        return data(self.name, result)

    @property
    def levels(self) -> list[Any]:
        """A categorical's distinct categories, in order."""
        return list(dict.fromkeys(map(tidy, self.categories or ())))

    def _ranks(self, labels: np.ndarray) -> np.ndarray:
        rank = {label: place for place, label in enumerate(self.levels)}
        try:
            found = [rank[x] if x == x else np.nan for x in labels.ravel().tolist()]
        except KeyError as label:
            raise ValueError(
                f"{label} has no place in the order of {self.name}, which is {list(rank)}."
            ) from None
        return np.reshape(found, labels.shape)

    def codes(self) -> Array:
        """Each row's place among a categorical's categories, and NaN where it is missing."""
        return data(self.name, self._ranks(_tidied(self.raw)))

    @cached_property
    def spellings(self) -> dict[Any, Any]:
        """For each tidy label, one way in which this column writes it."""
        return {tidy(x): x for x in [*(self.categories or ()), *self.raw.ravel().tolist()]}

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.isin and args[0] is self and len(args) == 2:
            return self.compare(np.isin, args[1]) != bool(options.get("invert"))
        types = [kind for kind in types if kind is not Labels]
        return self.raw.__array_function__(function, types, args, options)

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


Column = Array | Labels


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


def _column(name: str, raw: np.ndarray) -> Array | Labels:
    raw = with_gaps_as_nan(raw)
    return data(name, raw) if raw.dtype.kind in "fiub" else Labels(name, raw.copy())


def _table(name: str, given: Any, keys: list[Any]) -> Table:
    if len(set(keys)) < len(keys):
        raise ValueError(f"The columns of {name} need distinct names, but are {keys}.")
    return Table({key: bind(f"{name}[{key!r}]", given[key]) for key in keys}, len(given))


def _masked(name: str, given: np.ma.MaskedArray) -> Array | Labels:
    mask, raw = np.ma.getmaskarray(given).copy(), given.data
    if raw.dtype.kind not in "fiub":
        raw = with_gaps_as_nan(np.array(given.tolist(), object))
    if raw.dtype.kind not in "fiub":
        return Labels(name, raw)
    return data(name, raw, mask if mask.any() else None)


def _dataset(name: str, given: Any) -> Table:
    """An xarray Dataset's variables and coordinates, whose axes are then taken by position."""
    keys, seen = [*given.data_vars, *given.coords], dict[frozenset[Any], Any]()
    for key in keys:
        first = seen.setdefault(frozenset(given[key].dims), key)
        if given[key].dims != given[first].dims:
            raise ValueError(
                f"In {name}, {first!r} has the dimensions {given[first].dims} and {key!r} has "
                f"{given[key].dims}. A model takes axes by position, so transpose one of them."
            )
    keys.sort(key=lambda key: not given[key].ndim)  # a table is as long as its first column
    columns = {key: bind(f"{name}[{key!r}]", given[key]) for key in keys}
    return Table(columns, len(given[keys[0]]) if keys and given[keys[0]].ndim else 0)


def _categorical(name: str, given: Any) -> Array | Labels | None:
    """A column of categories as its own library means it, or None for any other column."""
    dtype = getattr(given, "dtype", None)
    if isinstance(dtype, np.dtype):
        return None
    if dtype is not None and hasattr(dtype, "ordered"):  # pandas', which need not be in a Series
        items, categories, is_ordered = given, list(dtype.categories), bool(dtype.ordered)
    else:
        import narwhals as nw  # late, since NumPy's arrays have no need of it

        if (arrow := nw.dependencies.get_pyarrow()) and isinstance(given, arrow.Array):
            given = arrow.chunked_array([given])
        series = nw.from_native(given, series_only=True, pass_through=True)
        if not isinstance(series, nw.Series) or series.dtype not in (nw.Categorical, nw.Enum):
            return None
        if series.implementation.is_pandas_like():  # it wraps one of Arrow's dictionaries
            series = nw.from_native(arrow.chunked_array(given), series_only=True)
        items, is_ordered = series.to_list(), nw.is_ordered_categorical(series)
        if isinstance(series.dtype, nw.Enum):
            categories = list(series.dtype.categories)
        elif is_ordered:  # narwhals would list Arrow's in the order in which they appear
            categories = series.to_arrow().dictionary.to_pylist()
        else:
            return _column(name, np.array(items, object))
    raw = np.fromiter((np.nan if x is None else x for x in items), object, len(items))
    return Labels(name, raw, categories, is_ordered)


def bind(name: str, given: Any) -> Any:
    """A copy of one argument, as the model will see it. Anything but an array is left alone."""
    if isinstance(given, (Array, Labels, str, bytes, np.generic)):
        return given
    if isinstance(given, dict):
        return {key: bind(f"{name}[{key!r}]", item) for key, item in given.items()}
    if isinstance(given, np.ndarray) and given.dtype.names:
        return _table(name, given, list(given.dtype.names))
    if isinstance(given, np.ma.MaskedArray):
        return _masked(name, given)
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
    if not hasattr(given, "__array__"):
        return given
    if hasattr(given, "data_vars"):
        return _dataset(name, given)
    if hasattr(type(given), "dims"):  # xarray wraps an array of another library
        return bind(name, given.data)
    if hasattr(given, "columns"):  # Arrow's are the columns themselves, and not their names
        names = given.column_names if hasattr(type(given), "column_names") else given.columns
        return _table(name, given, list(names))
    column = _categorical(name, given)
    column = _column(name, np.asarray(given)) if column is None else column
    if hasattr(given, "iloc") and given.index.dtype.kind == "O":
        vars(column)[_ROW_NAMES] = given.index
    return column


def as_row(name: str, bound: Any) -> Any:
    """A Series with named entries as a table of one row, and anything else as it is.

    Only its use can tell a row of a DataFrame from a column.
    """
    keys = getattr(bound, "__dict__", {}).get(_ROW_NAMES)
    if keys is None:
        return bound
    row = zip(keys, np.asarray(bound))
    return Table({key: bind(f"{name}[{key!r}]", [item]) for key, item in row}, 1)


def bind_like(name: str, given: Any, old: Any) -> Any:
    """New values for a bound leaf. Labels take its categories, and so its order."""
    new = bind(name, given)
    if not (isinstance(old, Labels) and old.categories is not None and isinstance(new, Column)):
        return new
    if isinstance(new, Array) and np.isnan(np.array(new)).all():  # it stands in for an absent one
        return new
    raw = new.raw if isinstance(new, Labels) else np.array(new)
    declared = list(new.categories or ()) if isinstance(new, Labels) and new.is_ordered else []
    unseen = [x for x in dict.fromkeys(raw.ravel().tolist()) if x == x and x not in old.categories]
    if old.is_ordered and not declared and (odd := {*map(tidy, unseen)} - {*old.levels}):
        raise ValueError(f"{odd.pop()!r} has no place in the order of {name}: {old.levels}.")
    categories = [*old.categories, *unseen]
    if [x for x in declared if x in old.categories] == old.categories:
        categories = declared
    return Labels(name, raw.astype(object), categories, old.is_ordered)
