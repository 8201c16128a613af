"""The kernels of u[t + 1, j] = log Σᵢ exp(u[t, i] + c[t, i] + a[t, i, j]), from u[0] = 0."""

import sys
from typing import NamedTuple

from foerster.engine.elementary import at_least, exp, log
from foerster.engine.jit import inner
from foerster.engine.lanes import WIDTH, Cursor, Lanes, sweep, where
from foerster.engine.matrices import add_rows
from foerster.engine.memory import Pointer, at, padded
from foerster.engine.vectors import add, fill, largest

_LOWEST = -sys.float_info.max
_TRUSTED = 1e100  # beside a sum within this factor of 1, what underflowed is negligible


class Sizes(NamedTuple):
    steps: int
    states: int
    stride: int  # from one step's a to the next, which is 0 if they are all the same

    @property
    def forward(self) -> int:
        """Room for u, then u + c, then the work."""
        return (
            (2 * self.steps + self.states + 1) * self.states + 4 * padded(self.states) + 5 * WIDTH
        )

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
    """It counts the elements that cannot be trusted."""
    out.set(log(x.get()) + shift)
    return where((x.get() > 1 / _TRUSTED) & (x.get() < _TRUSTED), 0.0, 1.0)


@sweep
def _raise_peaks(peaks: Cursor, w: Lanes, a: Cursor) -> None:
    peaks.set(where(w + a.get() > peaks.get(), w + a.get(), peaks.get()))


@sweep
def _add_shares(totals: Cursor, w: Lanes, a: Cursor, peaks: Cursor) -> None:
    totals.set(totals.get() + exp(w + a.get() - peaks.get()))


@sweep
def _add_logs(out: Cursor, totals: Cursor, peaks: Cursor) -> None:
    out.set(log(totals.get()) + peaks.get())


@inner
def _step_in_logs(
    k: int, out: Pointer, w: Pointer, a: Pointer, peaks: Pointer, totals: Pointer
) -> None:
    fill(k, peaks, _LOWEST)
    fill(k, totals, 0.0)
    for i in range(k):
        _raise_peaks(k, peaks, w[i], at(a, i * k))
    for i in range(k):
        _add_shares(k, totals, w[i], at(a, i * k), peaks)
    _add_logs(k, out, totals, peaks)


@inner
def forward(u: Pointer, a: Pointer, c: Pointer, sizes: Sizes) -> None:
    """With exp(u - offset) as the state, a step waits for no exponential and no logarithm.

    A step whose result is out of range is made again in logs, so nothing is lost to underflow.
    """
    steps, k, stride = sizes
    room, w = (k + WIDTH - 1) & -WIDTH, at(u, (steps + 1) * k + WIDTH)
    state = at(w, (steps * k + 2 * WIDTH) & -WIDTH)
    weights, factors = at(state, room), at(state, 2 * room)
    fill(k, u, 0.0)
    fill(k, state, 1.0)
    offset = highest = 0.0
    for t in range(steps):
        if t == 0 or stride:
            highest = largest(k * k, a)
            _exponentiate(k * k, factors, a, highest)
        peak = largest(k, c)
        add(k, w, u, c)
        _weigh(k, weights, state, c, peak)
        fill(k, state, 0.0)
        add_rows(state, weights, factors, k, k, k)
        u, offset = at(u, k), offset + (peak + highest)
        if _take_logs(k, u, state, offset):
            _step_in_logs(k, u, w, a, weights, state)
            offset = largest(k, u)
            _exponentiate(k, state, u, offset)
        a, c, w = at(a, stride), at(c, k), at(w, k)


@sweep
def _pass_back(slopes: Cursor, w: Lanes, a: Cursor, u: Cursor, adjoint: Cursor) -> Lanes:
    share = exp(w + a.get() - at_least(u.get(), _LOWEST))
    slope = where((adjoint.get() == 0.0) | (share == 0.0), 0.0, adjoint.get() * share)
    slopes.set(slopes.get() + slope)
    return slope


@inner
def backward(out: Pointer, a: Pointer, u: Pointer, in_u: Pointer, sizes: Sizes) -> None:
    """From `forward`'s result and the slopes in u: a row of work, the slopes in a, then in c."""
    steps, k, stride = sizes
    room, w = (k + WIDTH - 1) & -WIDTH, at(u, (steps + 1) * k + WIDTH)
    adjoint, in_a, moves = out, at(out, room), k * room if stride else 0
    in_c = at(in_a, k * room + (steps - 1) * moves)
    fill(room + k * room + (steps - 1) * moves, out, 0.0)
    for t in range(steps - 1, -1, -1):
        add(k, adjoint, adjoint, at(in_u, (t + 1) * k))
        for i in range(k):
            slopes, row = at(in_a, t * moves + i * room), at(a, t * stride + i * k)
            in_c[t * k + i] = _pass_back(k, slopes, w[t * k + i], row, at(u, (t + 1) * k), adjoint)
        for i in range(k):
            adjoint[i] = in_c[t * k + i]
