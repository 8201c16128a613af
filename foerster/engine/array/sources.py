"""From data as people hold them to arrays of numbers."""

from __future__ import annotations

from numbers import Number

import numpy as np

from foerster.engine.native.memory import as_doubles

_WORTH_NARROWING = 1024  # whole numbers, from which a copy in fewer bytes repays two passes


class Source:
    """A copy of what a "data" node came from. NaN stands in for `raw` where `mask` is set.

    It becomes doubles only when a formula reads it, as none does a column of labels.
    """

    def __init__(self, name: str, raw: np.ndarray, mask: np.ndarray | None) -> None:
        self.name, self.mask, self.dtype = name, mask, raw.dtype
        if raw.dtype.kind in "iu" and raw.size > _WORTH_NARROWING and raw.min() >= 0:
            self.held = raw.astype(np.min_scalar_type(raw.max()), order="C")
        else:
            self.held = as_doubles(raw) if raw.dtype == np.float64 else raw.copy()

    @property
    def raw(self) -> np.ndarray:
        return self.held.astype(self.dtype, copy=False)

    def numbers(self) -> np.ndarray:
        numbers = self.held if self.held.dtype == np.float64 else as_doubles(self.held)
        return numbers if self.mask is None else np.where(self.mask, np.nan, numbers)


def as_numbers(x: object) -> np.ndarray:
    """x as an array of numbers. Text and dates raise a TypeError that says how to convert them."""
    if x is None:
        raise TypeError("Expected numbers, and got None.")
    raw = with_gaps_as_nan(np.asarray(x))
    if raw.dtype.kind not in "fiub":
        items = raw.ravel().tolist() if raw.dtype.kind in "OUS" else []
        odd = [item for item in items if not isinstance(item, Number)] or [raw.dtype]
        example = next((item for item in odd if not str(item).replace(".", "").isdigit()), odd[0])
        what = f"text (such as {example!r})" if isinstance(example, (str, bytes)) else example
        advice = (
            "for example to days since a date"
            if raw.dtype.kind in "mM" or hasattr(example, "isoformat")
            else "for example with pd.to_numeric"
        )
        raise TypeError(
            f"{getattr(x, 'name', None) or 'This value'} is {what}, not numbers. Convert it first, "
            f"{advice}, or use fo.groups if it holds labels."
        )
    return raw


def _is_gap(item: object) -> bool:
    """Whether it is None, or a library's mark for a gap, which does not plainly equal itself."""
    if isinstance(item, (str, Number, np.generic)):
        return False
    return item is None or (is_same := item == item) is False or is_same is item


def with_gaps_as_nan(raw: np.ndarray) -> np.ndarray:
    """An array of objects with NaN for its gaps, and as numbers if all of them are."""
    if raw.dtype.kind != "O":
        return raw
    items = [x if type(x) is str or not _is_gap(x) else np.nan for x in raw.ravel().tolist()]
    if not all(isinstance(item, (Number, np.bool_)) for item in items):
        return np.fromiter(items, object, len(items)).reshape(raw.shape)
    found = np.array(items).reshape(raw.shape)
    return found.astype(np.float64) if found.dtype.kind == "O" else found
