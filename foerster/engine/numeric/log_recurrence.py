"""The kernels of u[t + 1, j] = log Σᵢ exp(u[t, i] + c[t, i] + a[t, i, j]), from u[0] = 0."""

import sys
from typing import NamedTuple

from foerster.engine.native.jit import inner
from foerster.engine.native.lanes import WIDTH, Cursor, Lanes, sweep, where
from foerster.engine.native.memory import Pointer, at, padded
from foerster.engine.numeric.elementary import exp, log
from foerster.engine.numeric.matrices import add_rows
from foerster.engine.numeric.vectors import fill, largest

_LOWEST = -sys.float_info.max
_TRUSTED = 1e100  # beside a sum within this factor of 1, what underflowed is negligible


class Sizes(NamedTuple):
    steps: int
    states: int
    stride: int  # from one step's a to the next, which is 0 if they are all the same

    @property
    def forward(self) -> int:
        """Room for u, then each term's share of its sum, then the work."""
        rows = (self.steps + 1) * self.states + 3
        return (self.steps + 1) * self.states + rows * padded(self.states) + 3 * WIDTH

    @property
    def slopes_in_a(self) -> tuple[int, int, int]:
        """Their shape, with rows padded to whole vectors."""
        return self.steps if self.stride else 1, self.states, padded(self.states)


@sweep
def _exponentiate(out: Cursor, x: Cursor, shift: Lanes) -> None:
    out.set(exp(x.get() - shift))


@sweep
def _weigh(out: Cursor, weights: Cursor, x: Cursor, shift: Lanes) -> None:
    out.set(weights.get() * exp(x.get() - shift))


@sweep
def _take_logs(out: Cursor, x: Cursor, shift: Lanes) -> Lanes:
    """The number of elements that cannot be trusted, once out = log x + shift."""
    out.set(log(x.get()) + shift)
    return where((x.get() > 1 / _TRUSTED) & (x.get() < _TRUSTED), 0.0, 1.0)


@sweep
def _raise_peaks(peaks: Cursor, w: Lanes, a: Cursor) -> None:
    peaks.set(where(w + a.get() > peaks.get(), w + a.get(), peaks.get()))


@sweep
def _add_terms(totals: Cursor, terms: Cursor, w: Lanes, a: Cursor, peaks: Cursor) -> None:
    terms.set(exp(w + a.get() - peaks.get()))
    totals.set(totals.get() + terms.get())


@sweep
def _add_logs(out: Cursor, totals: Cursor, peaks: Cursor) -> None:
    out.set(log(totals.get()) + peaks.get())


@sweep
def _invert(out: Cursor, totals: Cursor) -> None:
    out.set(where(totals.get() == 0.0, 0.0, 1.0 / totals.get()))


@sweep
def _share(out: Cursor, weight: Lanes, factors: Cursor, inverses: Cursor) -> None:
    out.set(weight * factors.get() * inverses.get())


@inner
def _layout(u: Pointer, sizes: Sizes) -> tuple[int, Pointer]:
    """The length of a padded row, and where the shares start."""
    steps, k, _ = sizes
    return (k + WIDTH - 1) & -WIDTH, at(u, ((steps + 1) * k + 2 * WIDTH) & -WIDTH)


@inner
def forward(u: Pointer, a: Pointer, c: Pointer, sizes: Sizes) -> None:
    """Write u, and after it the shares that `backward` needs.

    With exp(u - offset) as the state, a step waits for no exponential and no logarithm. A step
    whose result is out of range is made again in logs, so nothing is lost to underflow.
    """
    (steps, k, stride), (room, shares) = sizes, _layout(u, sizes)
    state = at(shares, steps * k * room)
    weights, inverses, factors = at(state, room), at(state, 2 * room), at(state, 3 * room)
    fill(k, u, 0.0)
    fill(k, state, 1.0)
    offset = highest = 0.0
    for t in range(steps):
        if t == 0 or stride:
            highest = largest(k * k, a)
            _exponentiate(k * k, factors, a, highest)
        peak, before, u = largest(k, c), u, at(u, k)
        _weigh(k, weights, state, c, peak)
        fill(k, state, 0.0)
        add_rows(state, weights, factors, k, k, k)
        offset += peak + highest
        if not _take_logs(k, u, state, offset):
            _invert(k, inverses, state)
            for i in range(k):
                _share(k, at(shares, i * room), weights[i], at(factors, i * k), inverses)
        else:
            peaks = weights
            fill(k, peaks, _LOWEST)
            fill(k, state, 0.0)
            for i in range(k):
                _raise_peaks(k, peaks, before[i] + c[i], at(a, i * k))
            for i in range(k):
                _add_terms(k, state, at(shares, i * room), before[i] + c[i], at(a, i * k), peaks)
            _add_logs(k, u, state, peaks)
            _invert(k, inverses, state)
            for i in range(k):
                _share(k, at(shares, i * room), 1.0, at(shares, i * room), inverses)
            offset = largest(k, u)
            _exponentiate(k, state, u, offset)
        a, c, shares = at(a, stride), at(c, k), at(shares, k * room)


@sweep
def _pass_back(slopes: Cursor, shares: Cursor, adjoint: Cursor) -> Lanes:
    is_unused = (adjoint.get() == 0.0) | (shares.get() == 0.0)
    slope = where(is_unused, 0.0, adjoint.get() * shares.get())
    slopes.set(slopes.get() + slope)
    return slope


@inner
def backward(out: Pointer, u: Pointer, in_u: Pointer, sizes: Sizes) -> None:
    """Write a row of work, the slopes in a and those in c, from `forward`'s result and `in_u`."""
    (steps, k, stride), (room, shares) = sizes, _layout(u, sizes)
    adjoint, in_a, moves = out, at(out, room), k * room if stride else 0
    in_c = at(in_a, k * room + (steps - 1) * moves)
    fill(room + k * room + (steps - 1) * moves, out, 0.0)
    for t in range(steps - 1, -1, -1):
        for i in range(k):
            adjoint[i] = in_u[(t + 1) * k + i] + (in_c[(t + 1) * k + i] if t + 1 < steps else 0.0)
        for i in range(k):
            slopes, row = at(in_a, t * moves + i * room), at(shares, (t * k + i) * room)
            in_c[t * k + i] = _pass_back(k, slopes, row, adjoint)
