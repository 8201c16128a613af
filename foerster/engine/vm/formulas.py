"""The elementwise operations of the tape, each as a formula on vector lanes."""

from collections.abc import Callable
from sys import float_info

from foerster.engine.native.lanes import Lanes, fma, sqrt, where
from foerster.engine.numeric import elementary, special


def _softplus(x: Lanes, decay: Lanes) -> Lanes:
    return where(x > 0.0, x, 0.0) + elementary.log1p(decay)


def _peak(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """The largest, held finite so that it can be subtracted."""
    early, late = where(a > b, a, b), elementary.at_least(c, -float_info.max)
    return elementary.at_most(where(early > late, early, late), float_info.max)


ARITHMETIC: dict[str, Callable[..., Lanes]] = {
    "copy": lambda a: a,
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "negative": lambda a: -a,
    "square": lambda a: a * a,
    "reciprocal": lambda a: 1.0 / a,
    "absolute": lambda a: abs(a),
    "sqrt": sqrt,
    "multiply_three": lambda a, b, c: a * b * c,
    "multiply_add": fma,
    "multiply_subtract": lambda a, b, c: fma(a, b, -c),
    "subtract_product": lambda a, b, c: fma(-a, b, c),
    # A product in which zero beats NaN and infinity: for unused branches, and for 0·log 0.
    "gate": lambda a, b: where(a == 0.0, 0.0, a * b),
    "maximum": lambda a, b: where((a > b) | (a != a), a, b),
    "minimum": lambda a, b: where((a < b) | (a != a), a, b),
    "less": lambda a, b: where(a < b, 1.0, 0.0),
    "less_equal": lambda a, b: where(a <= b, 1.0, 0.0),
    "equal": lambda a, b: where(a == b, 1.0, 0.0),
    "not_equal": lambda a, b: where(a != b, 1.0, 0.0),
    "where": lambda condition, a, b: where(condition != 0.0, a, b),
    "peak": _peak,
}
FORMULAS: dict[str, Callable[..., Lanes]] = ARITHMETIC | {
    "floor": elementary.floor,
    "fmod": elementary.fmod,
    "exp": elementary.exp,
    "exp_product": lambda a, b: elementary.exp(a * b),
    "expm1": elementary.expm1,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "scaled_log": elementary.scaled_log,
    "power": elementary.power,
    "tanh": elementary.tanh,
    "sin": elementary.sin,
    "cos": elementary.cos,
    "arcsin": elementary.arcsin,
    "arctan": elementary.arctan,
    # softplus and its derivative, expit, share one exponential: decay(x) = exp(-|x|).
    "decay": lambda x: elementary.exp(-abs(x)),
    "softplus": _softplus,
    "expit": lambda x, decay: where(x > 0.0, 1.0, decay) / (1.0 + decay),
    # Likewise logaddexp, in which equal infinities are no distance apart.
    "decay_apart": lambda a, b: elementary.exp(where(a == b, 0.0, -abs(a - b))),
    "add_logs": lambda a, b, decay: where(a > b, a, b) + elementary.log1p(decay),
    "share": lambda x, peak: elementary.exp(x - peak),  # a term of a longer sum
    "erf": special.erf,
    "erfc": special.erfc,
    "erfcx": special.erfcx,
    "ndtr": special.ndtr,
    "log_ndtr": special.log_ndtr,
    "ndtri": special.ndtri,
    "gammaln": special.gammaln,
    "digamma": special.digamma,
    "trigamma": special.trigamma,
    "log_rising": special.log_rising,
}
