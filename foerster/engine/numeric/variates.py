"""Exact samplers for kernels, each a pure function of its parameters and one uniform in (0, 1).

Invalid or infinite input gives NaN. Counts are doubles.
"""

from math import inf, nan

from foerster.engine.native.jit import inner
from foerster.engine.numeric.incomplete import log_beta_factor, log_gamma_factor
from foerster.engine.numeric.random import more_uniforms
from foerster.engine.numeric.scalars import exp, floor, log, log1p, ndtri, sqrt

_ATTEMPTS = 200  # each succeeds with probability above 0.7
_REJECT_FROM = 10.0  # the least mean for which Hörmann's envelopes hold


@inner
def log_gamma_variate(shape: float, u: float) -> float:
    """The logarithm of a Gamma(shape, 1) draw (Marsaglia and Tsang, 2000).

    Below shape 1 the draw is Gamma(shape + 1)·U^(1/shape), which can underflow. Its log is safe.
    """
    if not (0 < shape < inf and 0 < u < 1):
        return nan
    d = shape + 2 / 3 if shape < 1 else shape - 1 / 3
    c = 1 / (3 * sqrt(d))
    for attempt in range(_ATTEMPTS):
        position, height, boost = more_uniforms(u, attempt)
        z = ndtri(position)
        t, square = c * z, z * z
        log_cube = 3 * log1p(t)
        if t > -1 and (
            height < 1 - 0.0331 * square * square
            or log(height) < 0.5 * square + d * (log_cube - t * (3 + t * (3 + t)))
        ):
            return log(d) + log_cube + (log(boost) / shape if shape < 1 else 0.0)
    return nan


@inner
def _invert(u: float, mass: float, first_ratio: float, decline: float) -> float:
    """The u-quantile of a count with P(0) = mass, P(k+1)/P(k) = (first_ratio - k·decline)/(k+1)."""
    k = 0.0
    while u > mass > 1e-18:  # rounding can leave u above the sum of all the masses
        u -= mass
        mass *= (first_ratio - k * decline) / (k + 1)
        k += 1
    return k


@inner
def poisson_variate(rate: float, u: float) -> float:
    """Inversion for small rates, and otherwise transformed rejection (PTRS: Hörmann, 1993)."""
    if not (0 <= rate < inf and 0 < u < 1):
        return nan
    if rate < _REJECT_FROM:
        return _invert(u, exp(-rate), rate, 0.0)
    b = 0.931 + 2.53 * sqrt(rate)
    a = -0.059 + 0.02483 * b
    whole = floor(rate)  # added last, so that a huge rate does not round the offset
    for attempt in range(_ATTEMPTS):
        position, height, _ = more_uniforms(u, attempt)
        edge = 0.5 - abs(position - 0.5)
        k = whole + floor((2 * a / edge + b) * (position - 0.5) + (rate - whole + 0.43))
        if edge >= 0.07 and height <= 0.9277 - 3.6224 / (b - 2):
            return k
        height *= (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
        if k >= 0 and log(height * rate) <= log_gamma_factor(k + 1, rate):
            return k
    return nan


@inner
def _rare_successes(n: float, p: float, u: float) -> float:
    """A binomial draw for p ≤ ½."""
    mean = n * p
    if mean < _REJECT_FROM:
        return min(n, _invert(u, exp(n * log1p(-p)), mean / (1 - p), p / (1 - p)))
    spread = sqrt(mean * (1 - p))
    b = 1.15 + 2.53 * spread
    a = -0.0873 + 0.0248 * b + 0.01 * p
    whole, mode = floor(mean), floor(mean + p)
    for attempt in range(_ATTEMPTS):
        position, height, _ = more_uniforms(u, attempt)
        edge = 0.5 - abs(position - 0.5)
        k = whole + floor((2 * a / edge + b) * (position - 0.5) + (mean - whole + 0.5))
        if not 0 <= k <= n:
            continue
        if edge >= 0.07 and height <= 0.92 - 4.2 / b:
            return k
        height *= (2.83 + 5.1 / b) * spread / (a / (edge * edge) + b)
        peak = log_beta_factor(mode + 1, n - mode + 1, p)
        if log(height) <= log_beta_factor(k + 1, n - k + 1, p) - peak:
            return k
    return nan


@inner
def binomial_variate(n: float, p: float, u: float) -> float:
    """Inversion for small means, and otherwise transformed rejection (BTRS: Hörmann, 1993)."""
    if not (0 <= n < inf and n == floor(n) and 0 <= p <= 1 and 0 < u < 1):
        return nan
    count = _rare_successes(n, min(p, 1 - p), u)
    return count if p <= 0.5 else n - count
