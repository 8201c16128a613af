"""Where Markov chains start, and which of them must start again."""

from __future__ import annotations

import math

import numpy as np

from foerster.engine import graph
from foerster.engine.machine import Machine, Tape
from foerster.engine.random import stream_key, uniforms
from foerster.engine.tape import value
from foerster.model.joint import Joint

State = dict[str, np.ndarray]  # all that a chain needs to go on, so that it can be saved
_RADII = np.repeat([2.0, 0.5, 2.0, 0.01, 6.0, 20.0, 200.0], [8, 8, 64, 8, 64, 64, 32])
# Below this log density a start meets rivals: from an exponential's wall, the climb is very long.
_SUSPECT, _RIVALS, _FAR_LOWER = -1e5, 5, 30
_JUDGED_DRAWS = 50  # a fixed number, so that a short run and its extension equal a long one


def find(joint: Joint, density: Tape, seed: int, restarts: dict[int, int]) -> list[State]:
    """A state of finite density for each of these chains, given how often it has started before.

    Its θ is random in (-2, 2), or else at other scales. Starts stay dispersed, so that R-hat can
    see a second mode: a better point replaces the first only if that is lower by a large factor.
    """
    machine, place_inits, key = Machine(density), joint.init_tape(), stream_key(seed, "start")
    states = []
    for chain, count in restarts.items():
        tried, start, height, rivals = [], None, -math.inf, 0
        for attempt, radius in enumerate(_RADII, count * len(_RADII)):
            theta = (2 * uniforms(key, joint.dimension, chain, attempt)[None] - 1) * radius
            tried.append(place_inits.map(theta) if place_inits else theta)
            (result,) = machine.map(tried[-1])
            if np.isfinite(result).all() and result[-1] > height / _FAR_LOWER:
                start, height = tried[-1][0], result[-1]
            rivals += start is not None
            if height > _SUSPECT or rivals > _RIVALS:
                break
        if start is None:
            why = joint.explain(np.concatenate(tried[:64]), with_gradient=density.output_size > 1)
            raise ValueError(
                f"None of {len(tried)} starting points has a finite density: {why}. "
                "Correct that, or give fo.sample an init where the model holds."
            )
        state = {"theta": start, "chain": np.array(chain)}
        states.append(state | {"restarts": np.array(count)} if count else state)
    return states


def mode_margin(dimension: int) -> float:
    """A gap in log density that a chain does not cross while it stays in one mode."""
    return 10.0 + dimension


def strays(thetas: np.ndarray, log_densities: np.ndarray) -> list[int]:
    """The chains whose first draws lie in a mode that holds no mass beside another chain's.

    A mode's log mass is about its mean log density plus the logs of its sds. Both that and the
    density must fall far short, so a mode that is low but wide stays, and R-hat reports it.
    """
    heights, margin = log_densities[:, :_JUDGED_DRAWS].mean(axis=1), mode_margin(thetas.shape[2])
    if thetas.shape[1] < 10 or heights.max() - heights.min() <= margin:
        return []
    spreads = graph.constant(thetas[:, :_JUDGED_DRAWS].std(axis=1))
    masses = heights + value(graph.apply("log", spreads)).sum(axis=1)
    gaps = np.minimum(heights - heights[:, None], masses - masses[:, None])
    return np.flatnonzero((gaps > margin).any(axis=1)).tolist()
