"""A banded change of variables for long latent series, found by probing the Hessian.

A series x may be a Markov chain itself, or the innovations of one: s[t] = ρ s[t-1] + x[t], with
ρ = 0 or, say, ρ = 1 for a non-centred random walk. Either way the Hessian in s is tridiagonal, and
its Cholesky factor whitens the whole series in linear time, where a low-rank metric would need a
direction for every wavelength. Nothing is assumed: a latent that fails the probes is left alone.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from foerster.engine.tape import Machine
from foerster.inference.preconditioner import filter_rows

_SHORTEST = 48
NONE = np.empty((2, 0))
_PROBED_DRAWS = 12


@contextmanager
def as_innovations(series: np.ndarray, x: np.ndarray, g: np.ndarray) -> Iterator[None]:
    """For a while, hold draws and gradients in the coordinates e of x[t] = e[t] + c[t] s[t-1].

    Here s[t] = a[t] s[t-1] + e[t], and `series` holds the rows a and c.
    """
    if not series.size:
        yield
        return
    a, c = series
    filter_rows(x, a - c, -c, False)
    filter_rows(g, a, c, True)
    yield
    filter_rows(x, a, c, False)
    filter_rows(g, a - c, -c, True)


def _curvature(
    machine: Machine, theta: np.ndarray, span: slice, step: float
) -> tuple[float, np.ndarray, np.ndarray] | None:
    """ρ, and the diagonal and subdiagonal of the negative Hessian in s, if that is all of it."""
    n = span.stop - span.start

    def response(probes: np.ndarray) -> np.ndarray:
        points = np.repeat(theta[None], len(probes) + 1, 0)
        points[1:, span] += step * probes
        gradients = machine.map(points)[:, span]
        return (gradients[0] - gradients[1:]) / step

    t = np.arange(n)
    (column,) = response(1.0 * (t == n // 2)[None])
    if not abs(column[n // 2 - 1]) > 1e-4 * abs(column[n // 2]):
        return None
    rho = column[n // 2 - 2] / column[n // 2 - 1]
    # Three combs find a tridiagonal matrix, and a fourth pattern tests that it is one.
    combs = np.array([t % 3 == 0, t % 3 == 1, t % 3 == 2, t * t % 7 < 2], np.float64)
    probes = combs.copy()
    probes[:, 1:] -= rho * combs[:, :-1]
    found = response(probes)
    found[:, :-1] -= rho * found[:, 1:]
    middle, below, test = found[t % 3, t], found[t[:-1] % 3, t[1:]], combs[3]
    expected = middle * test
    expected[1:] += below * test[:-1]
    expected[:-1] += below * test[1:]
    fits = np.abs(expected - found[3]).sum() < 1e-3 * np.abs(below).sum()
    return (rho, middle, below) if fits and abs(rho) < 1.01 else None


@np.errstate(all="ignore")
def fit(machine: Machine, spans: list[slice], thetas: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The rows a and c for all of θ, zero outside series, from the mean Hessian over some draws."""
    series = np.zeros((2, thetas.shape[1]))
    draws = thetas[:: -max(len(thetas) // _PROBED_DRAWS, 1)]
    for span in [span for span in spans if span.stop - span.start >= _SHORTEST]:
        step, found = 1e-5 * float(np.median(scale[span])), []
        for theta in draws:
            if (curvature := _curvature(machine, theta, span, step)) is None:
                break
            found.append(curvature)
        else:
            rho, middle, below = (np.sum(part, 0) / len(found) for part in zip(*found))
            pivot, carried = float(middle[-1]), []
            for before, link in zip(middle[-2::-1].tolist(), below[::-1].tolist()):
                carried.append(-link / pivot if pivot > 0 else np.nan)
                pivot = before + carried[-1] * link
            if pivot > 0:
                series[:, span.start + 1 : span.stop] = carried[::-1]
                series[1, span.start + 1 : span.stop] -= rho
    return series if series.any() else NONE
