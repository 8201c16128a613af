"""Logarithms of the regularised incomplete beta and gamma functions, for kernels.

The tail on the near side of the mean is a leading factor over a continued fraction, and the other
tail is its complement (DiDonato and Morris, 1992, ACM TOMS 18). The gamma functions are limits of
the beta function, so one fraction serves all three. The logarithm's relative error is below 1e-11.
"""

from math import inf, nan

from foerster.engine.native.jit import inner
from foerster.engine.numeric.scalars import (
    digamma,
    exp,
    expm1,
    fma,
    gammaln,
    log,
    log1p,
    ndtr,
    sqrt,
    stirling_remainder,
)
from foerster.engine.numeric.special import HALF_LOG_2PI, STIRLING_FROM

_TINY_SHAPE = 0.02  # below this, the near tail is so close to one that its complement cancels
_HUGE_SHAPE = 1e9  # at the mean, the fraction takes about 9·∛shape terms
_MOST_TERMS = 30_000


@inner
def _log_peak(a: float) -> float:
    """log(aᵃ e⁻ᵃ / Γ(a))."""
    if a < STIRLING_FROM:
        return a * log(a) - a - gammaln(a)
    return 0.5 * log(a) - HALF_LOG_2PI - stirling_remainder(a)


@inner
def _deviance(a: float, excess: float, scale: float, x: float) -> float:
    """m - a - a log(m/a), where m = scale·x = a + excess (Loader, 2000)."""
    if abs(excess) < 0.4 * a:
        v = 0.5 * excess / fma(0.5, excess, a)
        series = 0.0
        for odd in range(29, 1, -2):
            series = (series + 2.0 / odd) * (v * v)
        return v * (excess - a * series)
    ratio = scale / a * x
    return excess - a * (log(ratio) if 1e-300 < ratio < inf else log(scale) - log(a) + log(x))


@inner
def _shortfall(a: float, b: float, x: float) -> float:
    """a - (a + b)x, without the rounding of a + b."""
    total = a + b
    return fma(-total, x, a) - (max(a, b) - total + min(a, b)) * x


@inner
def log_gamma_factor(a: float, x: float) -> float:
    """log(xᵃ e⁻ˣ / Γ(a)), in a form where nothing large cancels."""
    return _log_peak(a) - _deviance(a, x - a, 1.0, x)


@inner
def log_beta_factor(a: float, b: float, x: float) -> float:
    """log(xᵃ (1 - x)ᵇ / B(a, b)), in a form where nothing large cancels."""
    total, shortfall = a + b, _shortfall(a, b, x)
    peak = _log_peak(max(a, b)) - _log_peak(total) + _log_peak(min(a, b))
    return peak - _deviance(a, -shortfall, total, x) - _deviance(b, shortfall, total, 1 - x)


@inner
def _log_fraction(a: float, x: float, bx: float, shortfall: float) -> float:
    """log of xᵃ(1 - x)ᵇ / (B(a, b) Iₓ(a, b)), by Lentz's method. Given b·x, b may be infinite."""
    value = forward = a / (a + 1) * (shortfall + 1)
    backward = 0.0
    for m in range(1, _MOST_TERMS):
        previous, inverse = a + (m - 1), 1 / (a + (2 * m - 1))
        shared = (bx - m * x) * inverse * m
        above = shared * previous * ((bx + previous * x) * inverse)
        below = m + shared + (a + m) / (a + (2 * m + 1)) * (shortfall + 1 + m * (2 - x))
        backward = 1 / (below + above * backward)
        forward = below + above / forward
        value *= forward * backward
        if not abs(forward * backward - 1) > 3e-16:
            break
    return log(value)


@inner
def _log_rising_slightly(start: float, step: float) -> float:
    """gammaln(start + step) - gammaln(start) for start ≥ 1: digamma under Gauss's 3-point rule."""
    middle, reach = start + 0.5 * step, 0.3872983346207417 * step
    ends = digamma(middle - reach) + digamma(middle + reach)
    return step * (5 * ends + 8 * digamma(middle)) / 18


@inner
def _log_series(a: float, x: float, bx: float) -> float:
    """log(1 + a Σ (1 - b)ₖ xᵏ/(k! (a + k))) - gammaln(1 + a), accurate relative to a tiny a."""
    total, term = 0.0, 1.0
    for k in range(1, 70):
        term *= x - bx / k
        total += term / (a + k)
        if abs(term) < 1e-18:
            break
    return log1p(a * total) - _log_rising_slightly(1.0, a)


@inner
def _log_edgeworth(z: float, skewness: float, kurtosis: float) -> float:
    """log of the distribution function near the mean, to order 1/shape. `kurtosis` is excess."""
    square = z * z
    second = kurtosis / 24 * (square - 3) + skewness * skewness / 72 * ((square - 10) * square + 15)
    correction = skewness / 6 * (square - 1) + z * second
    return log(ndtr(z) - exp(-0.5 * square - HALF_LOG_2PI) * correction)


@inner
def _log_complement(log_p: float) -> float:
    return log(-expm1(log_p)) if log_p > -0.7 else log1p(-exp(log_p))


@inner
def log_betainc(a: float, b: float, x: float) -> float:
    """log Iₓ(a, b), for finite a, b > 0 and 0 ≤ x ≤ 1. Otherwise NaN."""
    total = a + b
    if not (a > 0 and b > 0 and total < inf and 0 <= x <= 1):
        return nan
    if x == 0 or x == 1:
        return log(x)
    shortfall = _shortfall(a, b, x)
    spread = sqrt(a / total * b)
    if min(a, b) > _HUGE_SHAPE and abs(shortfall) < spread:
        skewness = 2 * ((b - a) / total) / spread * sqrt(total / (total + 1))
        z = -shortfall / spread * sqrt(1 + 1 / total)
        return _log_edgeworth(z, skewness, 1.5 * skewness * skewness - 6 / total)
    factor = log_beta_factor(a, b, x)
    flipped = shortfall < 2 * x - 1  # x > (a + 1)/(a + b + 2)
    if flipped:
        a, b, x, log_x, shortfall = b, a, 1 - x, log1p(-x), -shortfall
    else:
        log_x = log(x)
    if a < _TINY_SHAPE:
        near = a * log_x + _log_rising_slightly(b + 1, a) - log1p(a / b) + _log_series(a, x, b * x)
    else:
        near = factor - _log_fraction(a, x, b * x, shortfall)
    return _log_complement(near) if flipped else near


@inner
def log_gamma_tail(a: float, x: float, side: float) -> float:
    """The log of the upper tail of Gamma(a, 1) if `side` is 1, and of the lower if it is -1.

    It is NaN unless a is finite and positive, and x ≥ 0.
    """
    if not (0 < a < inf and x >= 0):
        return nan
    if x == 0 or x == inf:
        return 0.0 if (x == 0) == (side > 0) else -inf
    spread = sqrt(a)
    if a > _HUGE_SHAPE and abs(x - a) < spread:
        return _log_edgeworth(side * (a - x) / spread, -2 * side / spread, 6 / a)
    upper = x - a >= 1
    if upper:  # the limit of Iₓ(n, a) for large n
        near = log_gamma_factor(a, x) - _log_fraction(1e300, 1.0, a, x - a)
    elif a < _TINY_SHAPE:
        near = a * log(x) + _log_series(a, 0.0, x)
    else:
        near = log_gamma_factor(a, x) - _log_fraction(a, 0.0, x, a - x)
    return near if upper == (side > 0) else _log_complement(near)
