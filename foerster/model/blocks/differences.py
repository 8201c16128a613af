"""Checking a hand-written gradient against finite differences."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from foerster.engine.numeric.random import stream_key, uniforms

_STEPS = np.array([1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10, 1e-11])
_FIRST_STEP = 4
_AGREEMENT = 1e-5
_MAX_BUNDLES = 100


def _contradiction(along: Callable[[float], float], level: float, claim: float) -> float | None:
    """The slope of `along` at 0, if it is surely not `claim`.

    No one step suits every density, so each of a ladder gets an error: its distance from the next,
    the gap between its one-sided slopes (curvature, a kink or noise), and rounding.
    """
    step = _STEPS[_FIRST_STEP]
    if abs((along(step) - along(-step)) / (2 * step) - claim) <= _AGREEMENT * abs(claim):
        return None
    up, down = np.array([[along(sign * step) for step in _STEPS] for sign in (1, -1)])
    slopes = (up - down) / (2 * _STEPS)
    if (abs(slopes - claim) <= _AGREEMENT * abs(claim)).any():
        return None
    errors = (np.abs(up + down - 2 * level) + 1e-15 * abs(level)) / _STEPS
    errors = np.maximum(errors[:-1], errors[1:]) + np.abs(np.diff(slopes))
    moved = (up != level) | (down != level)  # a step can be below the function's own precision
    usable = np.isfinite(errors) & (moved[1:] | ~moved.any())
    if not usable.any():
        return None
    best = np.argmin(np.where(usable, errors, np.inf))
    wrong = abs(slopes[best] - claim) > 10 * (errors[best] + _AGREEMENT * abs(claim))
    return float(slopes[best]) if wrong else None


def find_wrong_slope(
    function: Callable[[np.ndarray], float],
    x: np.ndarray,
    gradient: np.ndarray,
    coordinates: np.ndarray,
) -> tuple[int, float] | None:
    """One of `coordinates` where `gradient` is wrong, and the slope found there.

    Many coordinates are moved in bundles, each in a random direction, and only a bundle that
    disagrees is halved. So the number of calls does not grow with the dimension.
    """
    level, spread = function(x), 4 * uniforms(stream_key(0, "check"), len(x), 0, 0) - 2
    scales = np.where(x == 0, 1.0, np.abs(x)) * (spread + np.copysign(1.0, spread))
    pending = np.array_split(coordinates, _MAX_BUNDLES)[::-1]
    while pending:
        bundle = pending.pop()
        if not len(bundle):
            continue
        direction = np.zeros(len(x))
        direction[bundle] = scales[bundle]
        claim = (gradient[bundle] * scales[bundle]).sum()
        found = _contradiction(lambda t, d=direction: function(x + t * d), level, claim)  # type: ignore[misc]
        if found is not None and len(bundle) == 1:
            return int(bundle[0]), found / scales[bundle[0]] + 0.0
        if found is not None:
            pending += np.array_split(bundle, 2)[::-1]
    return None
