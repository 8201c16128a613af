"""The parts of `fo.SMC`, which moves a population of θ vectors along a path of targets.

θ holds all of a model's latents in unconstrained coordinates. A `Path` chooses the targets and
reweights the particles. Resampling, moves and the evidence belong to `evolve`.
"""

from foerster.inference.particles.resampling import SCHEMES, resample
from foerster.inference.particles.smc.loop import Keys, Population, evolve
from foerster.inference.particles.smc.moves import theta_scales
from foerster.inference.particles.smc.options import MOVES
from foerster.inference.particles.smc.paths import Batches, Levels, Path, Tempering
from foerster.inference.particles.smc.target import Point, Target
from foerster.inference.particles.smc.weights import next_delta, relative_cess

__all__ = [
    "Path", "Tempering", "Batches", "Levels", "Target", "Point",
    "relative_cess", "next_delta", "theta_scales", "MOVES", "resample", "SCHEMES",
    "evolve", "Population", "Keys",
]  # fmt: skip
