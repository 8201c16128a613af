"""Elementary functions of `Lanes`, from correctly rounded operations alone.

Each reduces its argument to a short range and evaluates a polynomial there. Special values follow
NumPy. Errors are below 2 ulp, or 4 ulp for `tanh`, `arcsin` and `arctan`.
"""

from collections.abc import Sequence
from math import factorial, inf, nan, pi

from foerster.engine.native.lanes import Lanes, fma, sqrt, where
from foerster.engine.numeric import coefficients
from foerster.engine.numeric.coefficients import HALF_PI, LOG_2, TWO_THIRDS

# Adding this rounds a double to a whole number, and leaves that number in the low bits of the sum.
ROUNDER = 1.5 * 2.0**52
ONE_BITS = 0x3FF << 52
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
_FRACTION_BITS = (1 << 52) - 1
_EXP_TAIL = [2 / factorial(n) for n in range(3, 15)]


def polynomial(x: Lanes, factors: Sequence[float]) -> Lanes:
    """Σ factors[i]·xⁱ by Estrin's scheme, whose depth is the logarithm of the degree."""
    terms: list[Lanes] = [x.like(factor) for factor in factors]
    while True:
        pairs = [fma(high, x, low) for low, high in zip(terms[::2], terms[1::2])]
        terms = pairs + terms[2 * len(pairs) :]
        if len(terms) == 1:
            return terms[0]
        x = x * x


def at_most(x: Lanes, limit: float) -> Lanes:
    """min(x, limit), where NaN stays NaN."""
    return where(x > limit, limit, x)


def at_least(x: Lanes, limit: float) -> Lanes:
    return where(x < limit, limit, x)


def copysign(x: Lanes, sign: Lanes) -> Lanes:
    return x.call("copysign", sign)


def floor(x: Lanes) -> Lanes:
    nearest = copysign(abs(x) + 2.0**52 - 2.0**52, x)
    return where(abs(x) < 2.0**52, where(nearest > x, nearest - 1, nearest), x)


def fmod(x: Lanes, y: Lanes) -> Lanes:
    """x less whole multiples of y, with the sign of x. It is exact, or NaN if x / y is vast."""
    rest, size = abs(x), abs(y)
    for _ in range(2):
        rest = fma(-floor(rest / size), size, rest)
    rest = where(abs(x) < 2.0**100 * size, where(rest < 0, rest + size, rest), nan)
    return where((size == inf) & (abs(x) < inf), x, copysign(rest, x))


def _split_exp(x: Lanes, bias: int, low: Lanes | None = None) -> tuple[Lanes, Lanes]:
    """exp(x + low) = 2ᵏ(1 + q): an integer whose low bits hold k + bias, and q."""
    rounded = fma(x, 1 / LOG_2[0], ROUNDER + bias)
    k = rounded - (ROUNDER + bias)
    r = fma(k, -LOG_2[0], x)
    r = fma(k, -LOG_2[1], r) if low is None else r + fma(k, -LOG_2[1], low)
    return rounded.reinterpret(), fma(r * r, polynomial(r, coefficients.EXP), r)


def _halves_of_power(exponent: Lanes) -> tuple[Lanes, Lanes]:
    """2ᵏ as two factors, so that overflow and gradual underflow need no case of their own."""
    half = exponent >> 1
    return (half << 52).reinterpret(), ((exponent - half) << 52).reinterpret()


def exp_of_sum(x: Lanes, low: Lanes | None) -> Lanes:
    """exp(x + low), for an argument that one double holds too coarsely and -1400 < x < 1400."""
    exponent, q = _split_exp(x, 2 * 1023, low)
    first, second = _halves_of_power(exponent)
    return fma(q, first, first) * second


def exp(x: Lanes) -> Lanes:
    return exp_of_sum(at_most(at_least(x, -750), 750), None)


def expm1(x: Lanes) -> Lanes:
    exponent, q = _split_exp(at_most(at_least(x, -40), 710), 1022)
    half = (exponent << 52).reinterpret()  # 2ᵏ itself may overflow when the result does not
    return where(abs(x) < 2.0**-54, x, 2 * fma(q, half, half - 0.5))


def tanh(x: Lanes) -> Lanes:
    grown = expm1(at_most(2 * abs(x), 40))
    return copysign(grown / (grown + 2), x)


def _split_log(x: Lanes, bias: Lanes | float = 2.0**52 + 1023) -> tuple[Lanes, Lanes]:
    """k and m in x = 2ᵏm with √½ ≤ m < √2, for positive normal x."""
    bits = x.reinterpret() + (ONE_BITS - _ROOT_HALF_BITS)
    k = ((bits >> 52) | (0x433 << 52)).reinterpret() - bias
    return k, ((bits & _FRACTION_BITS) + _ROOT_HALF_BITS).reinterpret()


def _special_log(x: Lanes, k: Lanes) -> Lanes:
    """k, or log x where that is not finite. Patching k keeps this off the longest chain."""
    return where(x > 0, where(x < inf, k, x), where(x == 0, -inf, nan))


def _split_any_log(x: Lanes) -> tuple[Lanes, Lanes]:
    tiny = x < 2.0**-1022
    k, m = _split_log(where(tiny, x * 2.0**54, x), where(tiny, 2.0**52 + 1077, 2.0**52 + 1023))
    return _special_log(x, k), m


def _join_log(k: Lanes, f: Lanes, f_plus_2: Lanes) -> Lanes:
    """k log 2 + log(1 + f). The latter is 2 artanh s for s = f/(2 + f), and 2s = f - sf."""
    s = f / f_plus_2
    z = s * s
    return fma(k, LOG_2[0], fma(s, fma(z, polynomial(z, coefficients.LOG), -f), f))


def unchecked_log(x: Lanes) -> Lanes:
    """log x, for x known to be positive, finite and not subnormal."""
    k, m = _split_log(x)
    return _join_log(k, m - 1, m + 1)


def log(x: Lanes) -> Lanes:
    k, m = _split_any_log(x)
    return _join_log(k, m - 1, m + 1)


def log1p(x: Lanes) -> Lanes:
    total = x + 1
    k, m = _split_log(total)
    # m - 1 = 2⁻ᵏx + (2⁻ᵏ - 1) keeps the bits of x that the sum lost.
    scale = (m.reinterpret() - total.reinterpret() + ONE_BITS).reinterpret()
    f = where(x < 2.0**60, fma(x, scale, scale - 1), m - 1)
    return copysign(_join_log(_special_log(total, k), f, f + 2), x)


def _add_exactly(large: Lanes, small: Lanes) -> tuple[Lanes, Lanes]:
    total = large + small
    return total, large - total + small


def _multiply_exactly(a: Lanes, b: Lanes | float) -> tuple[Lanes, Lanes]:
    product = a * b
    return product, fma(a, b, -product)


def _long_log(x: Lanes) -> tuple[Lanes, Lanes]:
    """log x as a sum of two doubles, to 63 bits: k log 2 + 2s + 2s³/3 + a small tail."""
    k, m = _split_any_log(x)
    f, inverse = m - 1, 1 / (m + 1)
    s = f * inverse
    s_low = fma(-s, f, fma(s, -2, f)) * inverse
    z, z_low = _multiply_exactly(s, s)
    cube, cube_low = _multiply_exactly(z, s)
    cubic, low = _multiply_exactly(cube, TWO_THIRDS[0])
    low = fma(fma(z_low, s, cube_low), TWO_THIRDS[0], fma(cube, TWO_THIRDS[1], low))
    low = fma(2 * s_low, fma(z, z, z + 1), fma(k, LOG_2[1], low))
    high, error = _multiply_exactly(k, LOG_2[0])
    for term in (2 * s, cubic, cube * z * polynomial(z, coefficients.LOG_TAIL)):
        low = low + error
        high, error = _add_exactly(high, term)
    return where(abs(k) < inf, high, k), low + error


def scaled_log(x: Lanes, factor: Lanes, factor_low: Lanes) -> Lanes:
    """(factor + factor_low) log x, rounded once, so that a whole logarithm in any base is exact."""
    high, low = _long_log(x)
    product, error = _multiply_exactly(high, factor)
    return where(abs(high) < inf, product + fma(high, factor_low, fma(low, factor, error)), high)


def _long_exp(x: Lanes, low: Lanes) -> Lanes:
    """`exp_of_sum` to 58 bits before its last rounding: 1 + r + r²/2 as two doubles, and a tail."""
    rounded = fma(x, 1 / LOG_2[0], ROUNDER + 2 * 1023)
    k = rounded - (ROUNDER + 2 * 1023)
    r, low = fma(k, -LOG_2[0], x), fma(k, -LOG_2[1], low)
    half_square, square_error = _multiply_exactly(0.5 * r, r)
    tail = fma(half_square * r, polynomial(r, _EXP_TAIL), square_error)
    line, line_error = _add_exactly(r.like(1), r)
    high, error = _add_exactly(line, half_square)
    tail = tail + (error + line_error)
    first, second = _halves_of_power(rounded.reinterpret())
    return (high + fma(high + tail, low, tail)) * first * second


def power(x: Lanes, y: Lanes) -> Lanes:
    """exp(y log|x|), with the sign and the special cases of C's `pow`. Exact powers are exact."""
    high, low = _long_log(abs(x))
    product, error = _multiply_exactly(y, high)
    error = where(abs(product) < 750, fma(y, low, error), 0)
    size = _long_exp(at_most(at_least(product, -750), 750), error)
    whole = floor(y) == y
    size = where((y == 0) | (x == 1) | ((x == -1) & whole), 1, size)
    signed = where(whole & (floor(0.5 * y) != 0.5 * y), copysign(size, x), size)
    return where((x < 0) & (x > -inf) & ~whole, nan, signed)


def _sine(r: Lanes, quadrant: Lanes) -> Lanes:
    """sin(r + quadrant·π/2) for |r| ≤ 0.8."""
    z = r * r
    sine = fma(r * z, polynomial(z, coefficients.SIN), r)
    cosine = fma(z, polynomial(z, coefficients.COS), 1)
    size = where((quadrant & 1) == 0, sine, cosine)
    return (size.reinterpret() ^ (quadrant >> 1 << 63)).reinterpret()


def _shifted_sine(x: Lanes, quadrants: int) -> Lanes:
    rounded = fma(x, 2 / pi, ROUNDER)
    k, r = rounded - ROUNDER, x
    for part in HALF_PI:
        r = fma(k, -part, r)
    return where(abs(x) <= 2.0**48, _sine(r, rounded.reinterpret() + quadrants), nan)


def sin(x: Lanes) -> Lanes:
    """NaN beyond |x| = 2⁴⁸, where neighbouring doubles are 1/16 of a radian apart."""
    return where(x == 0, x, _shifted_sine(x, 0))


def cos(x: Lanes) -> Lanes:
    """NaN beyond |x| = 2⁴⁸, as for `sin`."""
    return _shifted_sine(x, 1)


def sin_cos_pi(x: Lanes) -> tuple[Lanes, Lanes]:
    """sin πx and cos πx, for |x| < 2⁵⁰. The reduction is exact."""
    rounded = fma(x, 2, ROUNDER)
    r = pi * fma(rounded - ROUNDER, -0.5, x)
    return _sine(r, rounded.reinterpret()), _sine(r, rounded.reinterpret() + 1)


def _angle(y: Lanes, x: Lanes) -> Lanes:
    """arctan(y/x) for x, y ≥ 0, measured from the nearest of 0, π/4 and π/2."""
    flat, steep = y < 0.4143 * x, x < 0.4143 * y
    t = where(flat, y, where(steep, -x, y - x)) / where(flat, x, where(steep, y, y + x))
    turns, z = where(flat, 0, where(steep, 1, 0.5)), t * t
    rest = fma(t * z, polynomial(z, coefficients.ARCTAN), turns * HALF_PI[1]) + t
    return fma(turns, HALF_PI[0], rest)


def arctan(x: Lanes) -> Lanes:
    return copysign(_angle(abs(x), x.like(1)), x)


def arcsin(x: Lanes) -> Lanes:
    return copysign(_angle(abs(x), sqrt(fma(-x, x, 1))), x)
