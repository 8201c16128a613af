"""A search for mass that the last particles lack.

Tempering favours what is wide. A narrow mode may lose all its particles on the way, and the neck of
a funnel gains its mass too late for any to enter. Such places are high, so climbing finds them.
Each is given a Gaussian, whose draws weigh it by importance sampling.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from foerster.engine.numeric.random import normals
from foerster.inference.gaussian import Gaussian
from foerster.inference.particles.smc.evidence import posterior_density
from foerster.inference.particles.smc.mixture import Mixture
from foerster.inference.particles.smc.target import Target
from foerster.math import exp

SCOUTS = 600  # all miss a basin of 1% of the prior once in 400 runs
_ASCENT_STEPS, _MOST_MODES = 400, 3  # limits on the cost where a posterior has many modes
_FIRST_STEP = 0.1  # of a scout's distance from the particles' mean
_MOST_GROWTH, _RETREAT = 10, 0.25  # of a scout's step, after it rises and after it falls
_CLOUD = 1e-3  # of the particles' spread, which starts well inside any mode that matters
_HEAT, _FINALISTS = 60, 12  # a thin mode takes long to climb, so after these steps only a few go on
_LOWEST_PEAK = 6.0  # a narrow mode this far under the median particle holds no mass
_ROUNDS, _DRAWS, _ELITE = 16, 600, 100  # of a climb; the best sixth of the draws give the next fit
_LARGEST_LOG_WEIGHT = 300.0  # so that a squared weight is finite
_LONG_CLIMB = 3  # rounds; near a Gaussian, the climb ends sooner
_WIDENING = 1.2  # keeps the climbing Gaussian from collapsing before it has arrived
_LEAST_RISE = 0.05  # in log density, for a round to be followed by another
_CLIPPED = 3  # the largest weights count only as much as the next, so that luck raises no alarm
_DEEP = 1.0  # in log density, above the highest particle
_MAX_Z = 3.0  # under variances that are taken too large, so chance seldom reaches it


class Search:
    """Looks for places where these particles are fewer than `log_evidence` implies.

    `is_deep` says that a neck went on far above every particle, so that its end is in doubt.
    """

    def __init__(
        self,
        target: Target,
        thetas: np.ndarray,
        fit: Mixture,
        log_evidence: float,
        key: tuple[int, int],
    ) -> None:
        self.target, self.thetas, self.log_evidence = target, thetas, log_evidence
        self.heights = target.evaluate(posterior_density, thetas)
        self.home, self.is_deep = fit.parts, False
        self.radii = self.home[0].squared_radius(thetas)
        self.normals = normals(key, _DRAWS * target.dimension).reshape(_DRAWS, -1)
        self.squares = np.square(self.normals).sum(1)

    def neck(self) -> list[Gaussian]:
        """The places on the way up from the highest particles, if any of them lacks particles.

        A Gaussian climbs by being fitted to its own best draws, as in the cross-entropy method. A
        long climb shows a ridge, which may go on beyond its top, so then low draws count as well.
        """
        order = np.argsort(-self.heights, kind="stable")
        elite, level = self.thetas[order[:_ELITE]], -math.inf
        places, is_short = [], False
        for done in range(_ROUNDS):
            centre = elite.mean(0)
            place = Gaussian(centre + _WIDENING * (elite - centre))
            places.append(place)
            drawn, heights, log_weights = self._draw(place)
            if self._is_short(place, drawn, heights, log_weights):
                self.is_deep |= bool(heights[_ELITE] > self.heights.max() + _DEEP)
                is_short = True
            rises = heights[_ELITE] > level + _LEAST_RISE
            if not rises and done < _LONG_CLIMB:
                break
            candidates = log_weights[: 2 * _ELITE if rises else _DRAWS]
            best = np.argsort(-candidates, kind="stable")[:_ELITE]
            elite, level = drawn[best], heights[_ELITE]
        return places if is_short else []

    def modes(
        self, scouts: np.ndarray, explore: Callable[[np.ndarray], np.ndarray]
    ) -> Iterator[Gaussian]:
        """The modes that lack particles, among those that `scouts` climb to.

        `explore` turns a tight cloud of points into draws of the mode that it lies in.
        """
        home = self.home
        peaks, heights = _ascend(self.target, scouts, home)
        order = np.argsort(-heights, kind="stable")
        peaks = peaks[order[heights[order] > np.median(self.heights) - _LOWEST_PEAK]]
        for _ in range(_MOST_MODES):
            if not len(peaks):
                return
            cloud = peaks[0] + _CLOUD * (home[-1].place(self.normals) - home[-1].mean)
            place = Gaussian(explore(cloud))
            if self._is_short(place, *self._draw(place)):
                yield place
            apart = home[0].squared_radius(peaks - peaks[0] + home[0].mean)
            is_new = (apart > home[0].squared_radius(peaks) / 4) & ~place.holds(peaks)
            peaks = peaks[is_new]

    def _draw(self, place: Gaussian) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Draws of a Gaussian with their log densities and log weights, from the highest down."""
        drawn = place.place(self.normals)
        heights = self.target.evaluate(posterior_density, drawn)
        log_weights = heights + 0.5 * self.squares + place.log_volume - self.log_evidence
        order = np.argsort(-heights, kind="stable")
        return drawn[order], heights[order], log_weights[order]

    def _is_short(
        self, place: Gaussian, drawn: np.ndarray, heights: np.ndarray, log_weights: np.ndarray
    ) -> bool:
        """Whether the highest or the outermost part of a place has more mass than particles."""
        log_weights = np.where(place.holds(drawn), log_weights, -np.inf)
        ceiling = min(np.sort(log_weights)[-1 - _CLIPPED], _LARGEST_LOG_WEIGHT)
        weights = exp(np.minimum(log_weights, ceiling)) * len(self.thetas) / _DRAWS
        inside, radii = place.holds(self.thetas), self.home[0].squared_radius(drawn)
        for ours, theirs in ((heights, self.heights[inside]), (radii, self.radii[inside])):
            order = np.argsort(-ours, kind="stable")
            held = len(theirs) - np.searchsorted(np.sort(theirs), ours[order])
            expected = weights[order].cumsum()
            # Particles are not quite independent, so a count's variance is taken as twice its mean.
            variance = np.square(weights[order]).cumsum() + expected + held + 2
            if (expected - held > _MAX_Z * np.sqrt(variance)).any():
                return True
        return False


def _ascend(
    target: Target, thetas: np.ndarray, home: list[Gaussian]
) -> tuple[np.ndarray, np.ndarray]:
    """Where gradient ascent takes these points, and how high, leaving out those that come `home`.

    Steps follow the particles' covariance, with the lengths of Barzilai and Borwein (1988). So for
    a posterior near a Gaussian, all come home in a few.
    """
    if not target.has_gradient(posterior_density):
        return thetas[:0], np.empty(0)
    whole, n = home[0], target.dimension
    found = target.run(posterior_density, thetas, with_gradient=True)
    with np.errstate(all="ignore"):
        slopes = found[:, :n] * whole.spread(found[:, :n])
        rates = _FIRST_STEP * np.sqrt(whole.squared_radius(thetas) / slopes.sum(1))
        for done in range(_ASCENT_STEPS):
            is_home = np.any([part.holds(thetas) for part in home[1:] or home], axis=0)
            is_away = ~is_home & np.isfinite(found).all(1) & np.isfinite(rates)
            if done == _HEAT:
                order = np.argsort(np.where(is_away, -found[:, n], np.inf), kind="stable")
                is_away[order[_FINALISTS:]] = False
            thetas, found, rates = thetas[is_away], found[is_away], rates[is_away]
            if not len(thetas):
                break
            steps = rates[:, None] * whole.spread(found[:, :n])
            tried = target.run(posterior_density, thetas + steps, with_gradient=True)
            rises = np.isfinite(tried).all(1) & (tried[:, n] > found[:, n])
            before, after = ((steps * x[:, :n]).sum(1) for x in (found, tried))
            growth = before / np.maximum(before - after, before / _MOST_GROWTH)
            rates = rates * np.where(rises, growth, _RETREAT)
            thetas = np.where(rises[:, None], thetas + steps, thetas)
            found = np.where(rises[:, None], tried, found)
    return thetas, found[:, n]
