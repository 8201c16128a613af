"""Binding a model's arguments: whatever holds the data, the model sees positional copies."""

from __future__ import annotations

from typing import Any

import numpy as np

from foerster.engine.array.sources import with_gaps_as_nan
from foerster.engine.array.traced import Array, data
from foerster.model.labels import Column, Labels, tidy
from foerster.model.table import Table

_ROW_NAMES = "_row_names"  # where a bound Series keeps an index of text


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
