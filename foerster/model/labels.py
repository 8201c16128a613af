"""Columns of text, dates and categories, and when two labels are the same."""

from __future__ import annotations

import operator
import unicodedata
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from foerster.engine.array.traced import Array, as_array, data

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\ufeff"))  # a space of no width, and a byte order mark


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
        if isinstance(key, str):
            raise TypeError(f"{self.name} has no columns. For one row, pass df.iloc[[0]].")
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
