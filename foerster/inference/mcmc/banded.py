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

from foerster.engine.vm.machine import Machine
from foerster.inference.mcmc.preconditioner import filter_rows

_SHORTEST = 48  # a low-rank metric serves a shorter series
NONE = np.empty((2, 0))
_PROBED_DRAWS, _PROBED_NUMBERS = 12, 4000  # in all, and at a time
_STEP = 1e-5  # of a typical scale, for a finite difference of the gradient
_LEAST_LINK = 1e-4  # between neighbours, as a share of the diagonal; less is rounding
_TOLERANCE = 1e-3  # of the links' size, for the Hessian to count as tridiagonal
_LARGEST_RHO = 1.01  # a random walk's, with its rounding; a larger one would explode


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


def _response(
    machine: Machine, draws: np.ndarray, span: slice, probes: np.ndarray, step: float
) -> np.ndarray:
    """The negative Hessian at each draw, times each probe: (probe, draw, element)."""
    found = np.empty((len(probes), len(draws), probes.shape[-1]))
    unmoved = machine.map(draws)[:, span]
    for row, probe in zip(found, probes):
        moved = draws.copy()
        moved[:, span] += step * probe
        row[:] = (unmoved - machine.map(moved)[:, span]) / step
    return found


def _curvature(
    machine: Machine, draws: np.ndarray, span: slice, step: float
) -> tuple[float, np.ndarray, np.ndarray] | None:
    """The mean ρ, and diagonal and subdiagonal of the negative Hessian in s, if that is all."""
    n = span.stop - span.start
    t, half = np.arange(n), n // 2
    batch, sums = 1 + _PROBED_NUMBERS // n, (0.0, np.zeros(n), np.zeros(n - 1))
    for some in np.split(draws, range(1, len(draws), batch)):  # one draw rules out most latents
        (columns,) = _response(machine, some, span, 1.0 * (t == half)[None], step)
        if not (abs(columns[:, half - 1]) > _LEAST_LINK * abs(columns[:, half])).all():
            return None
        rho = columns[:, half - 2, None] / columns[:, half - 1, None]
        # Three combs find a tridiagonal matrix, and a fourth pattern tests that it is one.
        combs = np.array([t % 3 == 0, t % 3 == 1, t % 3 == 2, t * t % 7 < 2], np.float64)
        probes = np.repeat(combs[:, None], len(some), 1)
        probes[..., 1:] -= rho * combs[:, None, :-1]
        found = _response(machine, some, span, probes, step)
        found[..., :-1] -= rho * found[..., 1:]
        middle, below, test = found[t % 3, :, t].T, found[t[:-1] % 3, :, t[1:]].T, combs[3]
        expected = middle * test
        expected[:, 1:] += below * test[:-1]
        expected[:, :-1] += below * test[1:]
        fits = np.abs(expected - found[3]).sum(1) < _TOLERANCE * np.abs(below).sum(1)
        if not (fits.all() and abs(rho).max() < _LARGEST_RHO):
            return None
        sums = sum(rho[:, 0], sums[0]), sum(middle, sums[1]), sum(below, sums[2])
    return sums[0] / len(draws), sums[1] / len(draws), sums[2] / len(draws)


@np.errstate(all="ignore")
def fit(machine: Machine, spans: list[slice], thetas: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The rows a and c for all of θ, zero outside series, from the mean Hessian over some draws."""
    series = np.zeros((2, thetas.shape[1]))
    draws = thetas[:: -max(len(thetas) // _PROBED_DRAWS, 1)]
    for span in [span for span in spans if span.stop - span.start >= _SHORTEST]:
        step = _STEP * float(np.sort(scale[span])[(span.stop - span.start) // 2])
        if not (found := _curvature(machine, draws, span, step)):
            span = slice(span.start + 1, span.stop)  # a stationary start has a scale of its own
            found = _curvature(machine, draws, span, step)
        if found:
            rho, middle, below = found
            pivot, carried = float(middle[-1]), []
            for before, link in zip(middle[-2::-1].tolist(), below[::-1].tolist()):
                carried.append(-link / pivot if pivot > 0 else np.nan)
                pivot = before + carried[-1] * link
            if pivot > 0:
                series[:, span.start + 1 : span.stop] = carried[::-1]
                series[1, span.start + 1 : span.stop] -= rho
    return series if series.any() else NONE
