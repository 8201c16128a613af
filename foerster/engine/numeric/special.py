"""The error function, the gamma function and their relatives, as functions of `Lanes`.

Errors are below 8 ulp unless a docstring says otherwise. For negative arguments the gamma functions
subtract two terms, so near their zeros the error is that many ulp of the larger term.
"""

from collections.abc import Sequence
from math import inf, nan, pi
from sys import float_info

from foerster.engine.native.lanes import Lanes, fma, rarely, sqrt, where
from foerster.engine.numeric import coefficients
from foerster.engine.numeric.coefficients import DIGAMMA_ROOT
from foerster.engine.numeric.elementary import (
    at_most,
    copysign,
    exp_of_sum,
    floor,
    log,
    log1p,
    polynomial,
    sin_cos_pi,
    unchecked_log,
)

HALF_LOG_2PI = 0.9189385332046728
STIRLING_FROM = 8.0
_ROOT_HALF = 0.7071067811865476
_FAR = 2.0**64  # from here on erfcx and trigamma are multiples of 1/x


def _ratio(x: Lanes, above: Sequence[float], below: Sequence[float]) -> Lanes:
    return polynomial(x, above) / polynomial(x, below)


def _erfcx(x: Lanes) -> Lanes:
    """erfcx on [0, 2⁶⁴]: one ratio of polynomials, whose terms are all positive."""
    return _ratio(x, coefficients.ERFCX_ABOVE, coefficients.ERFCX_BELOW)


def _gaussian(x: Lanes, factor: float) -> Lanes:
    """exp(factor·x²) for a power of two `factor`. Rounding x² would cost up to x² ulp."""
    scaled = factor * x
    high = scaled * x
    return exp_of_sum(high, fma(scaled, x, -high))


def erfc(x: Lanes) -> Lanes:
    size = at_most(abs(x), 28)
    tail = _gaussian(size, -1) * _erfcx(size)
    return where(x < 0, 2 - tail, tail)


def erf(x: Lanes) -> Lanes:
    central = x * polynomial(x * x, coefficients.ERF)
    return rarely(abs(x) > 1, lambda: copysign(1 - erfc(abs(x)), x), central)


def erfcx(x: Lanes) -> Lanes:
    """exp(x²) erfc(x)."""
    size = abs(x)
    right = where(size > _FAR, 0.5641895835477563 / size, _erfcx(at_most(size, _FAR)))
    return rarely(x < 0, lambda: fma(_gaussian(at_most(size, 28), 1), 2, -right), right)


def ndtr(x: Lanes) -> Lanes:
    """Φ(x), from Φ(-|x|) = exp(-x²/2) erfcx(|x|/√2)/2."""
    size = at_most(abs(x), 40)
    tail = _gaussian(size, -0.5) * (0.5 * _erfcx(size * _ROOT_HALF))
    return where(x > 0, 1 - tail, tail)


def log_ndtr(x: Lanes) -> Lanes:
    """log Φ(x). One logarithm serves both tails: on the right, it gets back what 1 - tail lost."""
    scaled = 0.5 * _erfcx(at_most(abs(x), _FAR) * _ROOT_HALF)
    tail = _gaussian(at_most(abs(x), 40), -0.5) * scaled
    body, left = 1 - tail, x < 0
    rest = where(left, -0.5 * x * x, 1 - body - tail)
    return unchecked_log(where(left, scaled, body)) + rest


def ndtri(p: Lanes) -> Lanes:
    """The inverse of Φ, in the two variables of Wichura's algorithm AS 241 (1988)."""
    q = p - 0.5
    inside = fma(-q, q, 0.1875)

    def tail() -> Lanes:
        r = sqrt(-log(where(q < 0, p, 1 - p)))
        size = _ratio(r - 1.5, coefficients.NDTRI_TAIL_ABOVE, coefficients.NDTRI_TAIL_BELOW)
        return copysign(where(r == inf, inf, size), q)

    central = q * _ratio(inside, coefficients.NDTRI_ABOVE, coefficients.NDTRI_BELOW)
    return rarely(inside < 0, tail, central)


def stirling_remainder(x: Lanes) -> Lanes:
    """gammaln(x) - (x - ½) log x + x - ½ log 2π, for x ≥ 8."""
    inverse = 1 / x
    return inverse * polynomial(inverse * inverse, coefficients.STIRLING)


def _small_gammaln(x: Lanes, log_x: Lanes) -> Lanes:
    """gammaln on [0, 8], with its zeros at 1 and 2 as factors. Below 1, Γ(x) = Γ(1 + x)/x."""
    low = x < 1
    t = where(low, x, x - 1)
    ratio = _ratio(t, coefficients.GAMMALN_ABOVE, coefficients.GAMMALN_BELOW)
    return fma(t * (t - 1), ratio, where(low, -log_x, 0))


def _positive_gammaln(x: Lanes, log_x: Lanes) -> Lanes:
    large = fma(x - 0.5, log_x - 1, stirling_remainder(x) + (HALF_LOG_2PI - 0.5))
    return rarely(x < STIRLING_FROM, lambda: _small_gammaln(x, log_x), large)


def _reflection(x: Lanes) -> tuple[Lanes, Lanes]:
    """|sin πx|/π and ±cos πx for x < 0, whose ratio is tan(πx)/π. The first is 0 at the poles."""
    fraction = where(x == -inf, 0, -x - floor(-x))
    sine, cosine = sin_cos_pi(fraction)
    return where(fraction < 2.0**-30, fraction, sine * (1 / pi)), -cosine


def gammaln(x: Lanes) -> Lanes:
    """log|Γ(x)|. For x < 0, Γ(x)Γ(-x) = -π/(x sin πx)."""
    log_size = log(abs(x))
    right = _positive_gammaln(abs(x), log_size)

    def left() -> Lanes:
        sine, _ = _reflection(x)
        return where(sine == 0, inf, -log(sine) - (log_size + right))

    return rarely(x < 0, left, right)


def digamma(x: Lanes) -> Lanes:
    """ψ(x). Below 8 its root is a factor, and for x < 0, ψ(x) = ψ(1 - x) - π cot πx."""
    y = where(x < 0, 1 - x, x)
    inverse = 1 / y

    def small() -> Lanes:
        t = where(y < 1, y, y - 1)
        ratio = _ratio(t, coefficients.DIGAMMA_ABOVE, coefficients.DIGAMMA_BELOW)
        return fma(t - DIGAMMA_ROOT[0] - DIGAMMA_ROOT[1], ratio, where(y < 1, -inverse, 0))

    def left() -> Lanes:
        sine, cosine = _reflection(x)
        return where(sine == 0, nan, right - cosine / sine)

    series = fma(inverse, polynomial(inverse * inverse, coefficients.DIGAMMA_TAIL), 0.5)
    right = rarely(y < STIRLING_FROM, small, fma(-inverse, series, log(y)))
    return rarely(x < 0, left, right)


def trigamma(x: Lanes) -> Lanes:
    """ψ'(x) = 1/x² + ψ'(1 + x). For x < 0 it is (π/sin πx)² - ψ'(1 - x)."""
    size = abs(x)
    inverse = 1 / size
    ratio = _ratio(at_most(size, _FAR), coefficients.TRIGAMMA_ABOVE, coefficients.TRIGAMMA_BELOW)
    following = where(size > _FAR, inverse, ratio)

    def left() -> Lanes:
        cosecant = 1 / _reflection(x)[0]
        return fma(cosecant, cosecant, -following)

    return rarely(x < 0, left, fma(inverse, inverse, following))


def log_rising(a: Lanes, n: Lanes) -> Lanes:
    """gammaln(a + n) - gammaln(a) for a > 0 and n ≥ 0. NaN if either is negative.

    From a = 8 on, Stirling's formulas are subtracted by hand, so that nothing large cancels. The
    error is below 8 ulp of the result or of 8, whichever is larger, except that for a < 8 it
    counts in ulp of gammaln(a) if that is larger still.
    """
    total = a + n
    log_total = log(total)
    remainders = stirling_remainder(total) - stirling_remainder(a)
    large = fma(at_most(a, float_info.max) - 0.5, log1p(n / a), fma(n, log_total - 1, remainders))
    result = rarely(
        a < STIRLING_FROM,
        lambda: _positive_gammaln(total, log_total) - _small_gammaln(a, log(a)),
        large,
    )
    return where((a >= 0) & (n >= 0), where(n == 0, 0, result), nan)
