"""The portable functions on single doubles, for kernels.

The long ones are compiled once each and then called, which keeps compile times short.
"""

from typing import Any

from foerster.engine.native import lanes
from foerster.engine.native.jit import inner
from foerster.engine.numeric import elementary, special


def _called(formula: Any) -> Any:
    emitted = lanes.scalar(formula)

    def function(x: float) -> float:
        return emitted(x)

    function.__name__ = function.__qualname__ = formula.__name__
    return inner(function)


fma, sqrt, floor = lanes.scalar(lanes.fma), lanes.scalar(lanes.sqrt), lanes.scalar(elementary.floor)
exp, expm1 = _called(elementary.exp), _called(elementary.expm1)
log, log1p = _called(elementary.log), _called(elementary.log1p)
ndtr, ndtri = _called(special.ndtr), _called(special.ndtri)
gammaln, digamma = _called(special.gammaln), _called(special.digamma)
stirling_remainder = _called(special.stirling_remainder)
