"""Resampling a filter's particles, and tracing their families for the errors."""

from foerster.engine import scalars
from foerster.engine.jit import inner
from foerster.engine.memory import Pointer, at, bits_of, pointer
from foerster.engine.scalars import log
from foerster.inference.resampling import choose_ancestors
from foerster.inference.swarm import (
    BASE,
    FEWEST,
    NEWER,
    NORM,
    OLDER,
    TICK,
    TOTAL,
    VARIANCE,
    WEIGHT,
    Swarm,
    Wiring,
    inherited,
    stored,
)


@inner
def _concentration(n: int, labels: Pointer, weights: Pointer, total: float) -> float:
    """The sum of the squared shares of weight that families hold. Kin are adjacent."""
    run = weights[0]
    squares = run * run
    for i in range(1, n):  # products, where choices would be branches that nobody can predict
        kin, before = 1.0 * (labels[i] == labels[i - 1]), run
        run = scalars.fma(kin, before, weights[i])
        squares += weights[i] * scalars.fma(kin, before, run)
    return squares / (total * total)


@inner
def _equal_concentration(n: int, row: Pointer) -> float:
    """`_concentration` for equal weights, in whole numbers, which is far quicker."""
    labels, earlier_kin, pairs = bits_of(row), 0, 0
    for i in range(1, n):
        earlier_kin = (earlier_kin + 1) & -int(labels[i] == labels[i - 1])
        pairs += earlier_kin
    return (2 * pairs + n) / (n * n)


@inner
def choose(s: Swarm) -> None:
    """Choose ancestors, and add what the last weightings did to the evidence's variance."""
    totals, ancestors = s.totals, pointer(s.ancestors)
    crowding = _concentration(s.size, stored(s, OLDER, 0), stored(s, WEIGHT, 0), totals[TOTAL])
    totals[VARIANCE] += log((1 - min(totals[BASE], 0.95)) / (1 - min(crowding, 0.95)))
    choose_ancestors(
        ancestors, s.size, stored(s, WEIGHT, 0), s.size, totals[TOTAL],
        s.scheme, ~s.key0, s.key1, int(totals[TICK]), pointer(s.scratch),
    )  # fmt: skip
    for i in range(s.size, len(s.sums) * s.lanes):  # the lanes that pad the last block
        ancestors[i] = ancestors[s.size - 1]
    totals[NORM] = log(float(s.size))


@inner
def inherit(s: Swarm, wiring: Wiring, block: int) -> None:
    ancestors = at(pointer(s.ancestors), block * s.lanes)
    for k in range(len(wiring.live)):
        old, new = stored(s, wiring.live[k], 0), inherited(s, wiring.live[k], block * s.lanes)
        for i in range(s.lanes):
            new[i] = old[ancestors[i]]


@inner
def relabel(s: Swarm, wiring: Wiring) -> None:
    """When the newer families have grown few, they become the older ones."""
    older, newer = inherited(s, OLDER, 0), inherited(s, NEWER, 0)
    crowding = _equal_concentration(s.size, newer)
    if wiring.has_static:  # a static value never forgets its ancestor, so the labels must stay
        s.totals[FEWEST] = min(s.totals[FEWEST], 1 / crowding)
    elif crowding * s.least_families > 1:
        for i in range(len(s.sums) * s.lanes):
            older[i], newer[i] = newer[i], i
    s.totals[BASE] = _equal_concentration(s.size, older)
