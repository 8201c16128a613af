"""Traced arrays, with NumPy's manners."""

from foerster.engine.array import composites, functions  # noqa: F401  (they fill FUNCTIONS)
