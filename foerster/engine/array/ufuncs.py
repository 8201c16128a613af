"""NumPy's and SciPy's elementwise functions on traced arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from foerster.engine import graph
from foerster.engine.array.dispatch import on_host
from foerster.engine.array.traced import FUNCTIONS, Array, as_array
from foerster.engine.array.views import common_kind
from foerster.engine.graph.complements import accurate_difference, accurate_sum
from foerster.engine.graph.operations import OPERATIONS
from foerster.engine.graph.values import value
from foerster.engine.native.memory import require_memory

_TRUTHS = ("less", "less_equal", "equal", "not_equal")
_KEEP_TRUTHS = ("multiply", "absolute", "maximum", "minimum", "where")
_KEEP_WHOLE = (*_KEEP_TRUTHS, "add", "subtract", "negative", "square", "fmod")
_SUSPECT_SIZE = 1 << 26  # most often that of a column broadcast against a row by mistake
_FACTORIALS = [math.factorial(n) for n in range(23)]  # those that a double holds exactly
# 1 / log(base) as a sum of two doubles.
_PER_LOG_2 = 1.4426950408889634, 2.0355273740931033e-17
_PER_LOG_10 = 0.4342944819032518, 1.098319650216765e-17


def _merged_axes(arrays: list[Array], ndim: int) -> tuple[Any, ...]:
    axes: list[Any] = [None] * ndim
    for array in arrays:
        for axis, groups in enumerate(array.axes or (), ndim - array.ndim):
            if groups is not None:
                groups.require_same(axes[axis], "combined with")
                axes[axis] = groups
    return tuple(axes)


def elementwise(op: str, *operands: object) -> Array:
    """The result of an elementwise operation of the table, with NumPy's type for it."""
    arrays = [x if isinstance(x, Array) else as_array(x) for x in operands]
    result = Array(graph.apply(op, *[array.node for array in arrays]))
    if result.node.size > _SUSPECT_SIZE:
        require_memory(result.node.size, f"An array of shape {result.shape}")
    if op in _TRUTHS:
        result.kind = "b"
    elif op in _KEEP_WHOLE and arrays[-1].kind != "f":
        kinds = {array.kind for array in arrays[op == "where" :]}
        result.kind = common_kind(kinds if op in _KEEP_TRUTHS else {*kinds, "i"})
    for array in arrays:
        if array.axes:
            result.axes = _merged_axes(arrays, result.ndim)
            break
    return result


where, gate = partial(elementwise, "where"), partial(elementwise, "gate")


def softplus(x: object) -> Array:
    return elementwise("softplus", x, elementwise("decay", x))


def _logaddexp(a: Any, b: Any) -> Array:
    a, b = as_array(a), as_array(b)
    return softplus(a + b) if graph.ZERO in (a.node, b.node) else elementwise("logaddexp", a, b)


def _truth(x: Any) -> Any:
    x = as_array(x)
    return x if x.kind == "b" else x != 0


def _as_truth(x: Array) -> Array:
    return Array(x.node, "b", x.axes)


def _bitwise(name: str, logical: str) -> Callable[..., Array]:
    """The function for &, |, ^ or ~, which on zeros and ones of any type is logic."""

    def operate(*operands: Any) -> Array:
        arrays = list(map(as_array, operands))
        whole = [x for x in arrays if x.kind == "i"]
        if any(((x < 0) | (x > 1)).any() for x in (np.array(x) for x in whole if x.node.known)):
            return on_host(name, getattr(np, name), *arrays)
        if whole and name == "invert":
            raise TypeError(
                "In NumPy, ~x of whole numbers is -x - 1, even of zeros and ones. Write x == 0."
            )
        result = FUNCTIONS[logical](*arrays)
        return Array(result.node, "i", result.axes) if whole else result

    return operate


def _add(a: Any, b: Any) -> Array:
    result = elementwise("add", a, b)
    if result.node.op == "add" and (accurate := accurate_sum(*result.node.args)):
        return result.like(accurate, result.axes)
    are_truths = result.kind == "i" and as_array(a).kind == as_array(b).kind == "b"
    return elementwise("maximum", a, b) if are_truths else result


def _subtract(a: Any, b: Any) -> Array:
    result = elementwise("subtract", a, b)
    accurate = result.node.op == "subtract" and accurate_difference(*result.node.args)
    return result.like(accurate, result.axes) if accurate else result


def _comparison(op: str, flip: bool = False) -> Callable[..., Array]:
    def compare(a: Any, b: Any) -> Array:
        a, b = _as_stored(a, b), _as_stored(b, a)
        return elementwise(op, b, a) if flip else elementwise(op, a, b)

    return compare


def _as_stored(number: Any, other: Any) -> Any:
    """A Python float as NumPy compares it with float32 data, which is in their precision."""
    if type(number) is not float or not isinstance(other, Array) or not other.node.known:
        return number
    node = other.node
    while OPERATIONS[node.op].kind == "move" and node.op != "pack":
        node = node.args[0]
    return node.attr.dtype.type(number) if node.op == "data" and other.kind == "f" else number


def _log(x: Any) -> Array:
    """The logarithm. That of data is rounded once, so that as a rule it equals NumPy's."""
    x = as_array(x)
    is_data = x.node.known and x.node.op != "literal"
    return elementwise("scaled_log", x, 1, 0) if is_data else elementwise("log", x)


def _power(a: Any, b: Any) -> Array:
    a, b = as_array(a), as_array(b)
    result = elementwise("power", a, b)
    if "f" not in (a.kind, b.kind) and b.node.known and (value(b.node) >= 0).all():
        result.kind = "i"
    return result


def _divmod(a: Any, b: Any) -> tuple[Array, Array]:
    """The quotient and the exact remainder that it comes from: 1 / 0.1 itself rounds up to 10."""
    a, b = as_array(a), as_array(b)
    rest = elementwise("fmod", a, b)
    wraps = (rest != 0) & ((rest < 0) != (b < 0))
    quotient = where(b == 0, a / b, _rint((a - rest) / b) - wraps)
    return Array(quotient.node, rest.kind, quotient.axes), where(wraps, rest + b, rest)


def _rint(x: Any) -> Array:
    down = np.floor(x)
    excess, is_odd = x - down, np.floor(down / 2) != down / 2
    return down + ((excess > 0.5) | ((excess == 0.5) & is_odd))


def _cbrt(x: Any) -> Array:
    """The cube root. An exact one has few bits: the rough one cut to 26 (Veltkamp's split)."""
    rough = np.sign(x) * abs(x) ** (1 / 3)
    spread = rough * (2.0**27 + 1)
    short = spread - (spread - rough)
    return where(short * short * short == x, short, rough)


def _hypot(a: Any, b: Any) -> Array:
    """√(a² + b²), scaled by a power of two where a square would overflow or underflow."""
    a, b = as_array(a), as_array(b)
    size = np.maximum(abs(a), abs(b))
    scale = where(size > 2.0**500, 2.0**-600, where(size < 2.0**-500, 2.0**600, 1.0))
    return np.sqrt((a * scale) ** 2 + (b * scale) ** 2) / scale


def _arcsinh(x: Any) -> Array:
    sign = where(x < 0, -1.0, 1.0)
    size = sign * x
    near = np.minimum(size, 1e100)  # beyond this the square is of no account, and could overflow
    return sign * np.log1p(size + size * (near / (1 + np.sqrt(1 + near * near))))


def _arctan2(y: Any, x: Any) -> Array:
    y, x = as_array(y), as_array(x)
    half_turn = where(y < 0, -math.pi, math.pi)
    flat = np.arctan(y / x) + where(x < 0, half_turn, 0.0)
    return where(abs(y) > abs(x), half_turn / 2 - np.arctan(x / y), where(x == 0, 0.0, flat))


def _gamma(x: Any) -> Array:
    found = where((x < 0) & (np.floor(x) % 2 == 1), -1.0, 1.0) * np.exp(elementwise("gammaln", x))
    is_listed = (x == np.floor(x)) & (x >= 1) & (x <= len(_FACTORIALS))
    listed = Array(graph.take(graph.constant(_FACTORIALS), where(is_listed, x - 1, 0).node))
    # The error is passed through floor, which has no slope, and so the gradient stays.
    return found + where(is_listed, np.floor((listed - found) * 2.0**60) / 2.0**60, 0.0)


def betaln(a: object, b: object) -> Array:
    # At a tie the gradient goes to the second operand, and so each of a and b gets its own.
    small, large = elementwise("minimum", b, a), elementwise("maximum", a, b)
    return elementwise("gammaln", small) - elementwise("log_rising", large, small)


_PRIMITIVES = (
    "multiply", "divide", "negative", "square", "reciprocal", "absolute", "sqrt", "maximum",
    "minimum", "where", "floor", "fmod", "exp", "expm1", "log1p", "tanh", "sin", "cos", "arcsin",
    "arctan", "erf", "erfc", "erfcx", "ndtr", "log_ndtr", "ndtri", "gammaln",
)  # fmt: skip
FUNCTIONS.update({name: partial(elementwise, name) for name in _PRIMITIVES})
FUNCTIONS.update(
    {op: _comparison(op) for op in _TRUTHS},
    add=_add,
    subtract=_subtract,
    log=_log,
    power=_power,
    positive=lambda x: x.copy(),
    fabs=partial(elementwise, "absolute"),
    float_power=partial(elementwise, "power"),
    psi=partial(elementwise, "digamma"),
    greater=_comparison("less", flip=True),
    greater_equal=_comparison("less_equal", flip=True),
    logical_and=lambda a, b: _as_truth(_truth(a) * _truth(b)),
    logical_or=lambda a, b: _as_truth(elementwise("maximum", _truth(a), _truth(b))),
    logical_xor=lambda a, b: _truth(a) != _truth(b),
    logical_not=lambda x: x == 0,
    isnan=lambda x: x != x,
    isinf=lambda x: abs(x) == math.inf,
    isfinite=lambda x: abs(x) < math.inf,
    sign=lambda x: where(x == x, (x > 0) - (x < 0), x),
    heaviside=lambda x, at_zero: where(as_array(x) == 0, at_zero, as_array(x) > 0),
    ceil=lambda x: -np.floor(-x),
    trunc=lambda x: where(x < 0, np.ceil(x), np.floor(x)),
    rint=_rint,
    divmod=_divmod,
    floor_divide=lambda a, b: _divmod(a, b)[0],
    remainder=lambda a, b: _divmod(a, b)[1],
    cbrt=_cbrt,
    hypot=_hypot,
    exp2=lambda x: 2.0**x,
    exp10=lambda x: 10.0**x,
    log2=lambda x: elementwise("scaled_log", x, *_PER_LOG_2),
    log10=lambda x: elementwise("scaled_log", x, *_PER_LOG_10),
    logaddexp=_logaddexp,
    deg2rad=lambda x: x * (math.pi / 180),
    rad2deg=lambda x: x * (180 / math.pi),
    tan=lambda x: np.sin(x) / np.cos(x),
    arccos=lambda x: 2 * np.arctan(np.sqrt((1 - x) / (1 + x))),
    arctan2=_arctan2,
    sinh=lambda x: (np.expm1(x) - np.expm1(-x)) / 2,
    cosh=lambda x: (np.exp(x) + np.exp(-x)) / 2,
    arcsinh=_arcsinh,
    arccosh=lambda x: np.log1p(x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1)),
    arctanh=lambda x: (np.log1p(x) - np.log1p(-x)) / 2,
    expit=lambda x: elementwise("expit", x, elementwise("decay", x)),
    log_expit=lambda x: -softplus(-x),
    logit=lambda p: np.log(p) - np.log1p(-p),
    xlogy=lambda x, y: gate(x, elementwise("log", y)),
    xlog1py=lambda x, y: gate(x, elementwise("log1p", y)),
    gamma=_gamma,
    betaln=betaln,
    beta=lambda a, b: np.exp(betaln(a, b)),
    betainc=lambda a, b, x: np.exp(elementwise("log_betainc", a, b, x)),
    gammainc=lambda a, x: np.exp(elementwise("log_gammainc", a, x)),
    gammaincc=lambda a, x: np.exp(elementwise("log_gammaincc", a, x)),
)
FUNCTIONS.update(
    {f"bitwise_{op}": _bitwise(f"bitwise_{op}", f"logical_{op}") for op in ("and", "or", "xor")},
    invert=_bitwise("invert", "logical_not"),
    radians=FUNCTIONS["deg2rad"],
    degrees=FUNCTIONS["rad2deg"],
)
