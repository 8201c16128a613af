"""Posteriors with known answers, most of them hard. No answer here comes from a sampler."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

import foerster as fo
from foerster import dist, exact
from tests.inference.particles.smc import targets as closed_forms
from tests.models import BOOK, EXACT, ROOT, moments

SAMPLERS = ("NUTS", "Metropolis", "SMC")
WITHOUT_GRADIENT = ("Metropolis", "SMC")


class Target(NamedTuple):
    """A model and its `answer` for `fo.check`. `derive` gives the draws of any other quantities."""

    model: Any
    answer: dict[str, Any]
    methods: tuple[str, ...] = SAMPLERS
    derive: Callable[[Any], dict[str, np.ndarray]] = lambda post: {}


def weighted(log_mass: np.ndarray, **quantities: np.ndarray) -> dict[str, Any]:
    """The answer from the log mass of each cell of a grid, and each quantity's value there."""
    total = special.logsumexp(log_mass)
    mass = np.exp(log_mass - total)
    means = {name: (mass * x).sum() for name, x in quantities.items()}
    sds = {name: np.sqrt((mass * (x - means[name]) ** 2).sum()) for name, x in quantities.items()}
    return {name: (means[name], sds[name]) for name in means} | {"log_evidence": total}


def book(name: str, methods: tuple[str, ...] = SAMPLERS) -> Target:
    return Target(
        BOOK[name], moments(name) | {"log_evidence": EXACT[name]["log_evidence"]}, methods
    )


def regression(rows: int, columns: int) -> Target:
    data = closed_forms.regression_data(rows, columns)
    return Target(closed_forms.regression(*data), closed_forms.regression_answer(*data))


def rate(*counts: int) -> Target:
    return Target(closed_forms.rate(list(counts)), closed_forms.rate_answer(counts))


def modes(n: int, *parts: tuple[float, Any, Any], prior: float = 5.0) -> Target:
    """A normal prior, and a likelihood that sums normals: (weight, mean, sd or covariance)."""
    normals = [
        (np.log(w), np.broadcast_to(mean, n), s if np.ndim(s) == 2 else np.eye(n) * np.square(s))
        for w, mean, s in parts
    ]

    @fo.model
    def model():
        x = fo.sample("x", dist.Normal(0, prior), shape=n)
        terms = [
            log_weight + dist.MvNormal(mean, chol=np.linalg.cholesky(covariance)).logpdf(x)
            for log_weight, mean, covariance in normals
        ]
        fo.factor("modes", fo.math.logsumexp(np.stack(terms)))

    log_masses, means, variances = [], [], []
    for log_weight, mean, covariance in normals:
        spread = covariance + prior**2 * np.eye(n)
        log_masses.append(log_weight + stats.multivariate_normal(mean, spread).logpdf(np.zeros(n)))
        means.append(prior**2 * np.linalg.solve(spread, mean))
        variances.append(prior**2 * np.linalg.solve(spread, covariance).diagonal())
    shares = special.softmax(log_masses)
    mean = shares @ means
    sd = np.sqrt(shares @ (variances + np.square(means - mean)))
    return Target(model(), {"x": (mean, sd), "log_evidence": special.logsumexp(log_masses)})


def thin_mode(n: int = 11, correlation: float = 0.9995, share: float = 0.1) -> Target:
    """Two modes with equal sds. The one with `share` of the mass is thin, and so far higher."""
    covariance, shift = np.eye(n), 6 * np.eye(n)[0]
    covariance[1:, 1:] += correlation * (1 - np.eye(n - 1))
    apart = np.append(0.01, np.ones(n - 1))
    thin = covariance * np.outer(apart, apart)
    return modes(n, (share, shift, thin), (1 - share, -shift, apart), prior=10.0)


def hierarchy(y: np.ndarray, noise: Any, spread: float, is_centred: bool = True) -> Target:
    """Group effects whose log sd is Normal(0, spread). The wider that is, the worse the funnel."""

    @fo.model
    def model():
        scale = np.exp(fo.sample("log_scale", dist.Normal(0, spread)))
        effect = fo.sample("effect", dist.Normal(0, scale if is_centred else 1), shape=len(y))
        fo.observe("y", dist.Normal(effect if is_centred else scale * effect, noise), y)

    v, step = np.linspace(-8 * spread, 8 * spread, 20_001, retstep=True)
    rows = stats.norm.logpdf(y, 0, np.hypot(np.exp(v)[:, None], noise)).sum(1)
    answer = weighted(stats.norm.logpdf(v, 0, spread) + rows + np.log(step), log_scale=v)
    return Target(model(), answer)


def vanishing_noise(n: int, spread: float) -> Target:
    """Readings of 0 whose log variance is Normal(0, spread): a funnel that the prior lacks."""

    @fo.model
    def model():
        v = fo.sample("v", dist.Normal(0, spread))
        x = fo.sample("x", dist.Normal(0, 10), shape=n)
        fo.observe("y", dist.Normal(x, np.exp(v / 2)), np.zeros(n))

    v, step = np.linspace(-8 * spread, 8 * spread, 20_001, retstep=True)
    rows = n * stats.norm.logpdf(0, 0, np.hypot(10, np.exp(v / 2)))
    return Target(model(), weighted(stats.norm.logpdf(v, 0, spread) + rows + np.log(step), v=v))


def noise(seed: int, count: int, sd: float = 1.0) -> np.ndarray:
    return np.random.default_rng(seed).normal(0, sd, count).round(3)


def plane(log_likelihood: Callable[[Any, Any], Any], prior: float = 3.0) -> Target:
    """Two latents with normal priors, and a likelihood that runs both traced and on a grid."""

    @fo.model
    def model():
        a, b = (fo.sample(name, dist.Normal(0, prior)) for name in "ab")
        fo.factor("likelihood", log_likelihood(a, b))

    a, step = np.linspace(-6 * prior, 6 * prior, 1201, retstep=True)
    a, b = a[:, None], a
    log_prior = stats.norm.logpdf(a, 0, prior) + stats.norm.logpdf(b, 0, prior)
    return Target(model(), weighted(log_prior + log_likelihood(a, b) + 2 * np.log(step), a=a, b=b))


def clusters(centres: tuple[float, float], weight: float, is_ordered: bool = False) -> Target:
    """The two means of a mixture with known weights. Equal weights let the labels switch."""
    y = noise(1, 30) + np.where(np.arange(30) < 30 * weight, *centres)

    def log_likelihood(a, b):
        b = a + np.exp(b) if is_ordered else b
        one, other = np.log(weight), np.log1p(-weight)
        return sum(np.logaddexp(one - (x - a) ** 2 / 2, other - (x - b) ** 2 / 2) for x in y)

    return plane(log_likelihood, prior=2.0)


def heavy_tails(nu: float, n: int) -> Target:
    """Student's t, barely touched by a datum on another latent. Its CDF is uniform."""

    @fo.model
    def model():
        fo.sample("x", dist.StudentT(nu, 0, 1), shape=n)
        fo.observe("y", dist.Normal(fo.sample("mu", dist.Normal(0, 1)), 0.1), 1.0)

    answer = {
        "cdf": (np.full(n, 0.5), np.full(n, 12**-0.5)),
        "log_evidence": stats.norm.logpdf(1, 0, np.hypot(1, 0.1)),
    }
    return Target(model(), answer, derive=lambda post: {"cdf": stats.t.cdf(post["x"], nu)})


def outliers(*y: float) -> Target:
    """A location and a log scale under Cauchy noise."""
    return plane(lambda a, b: sum(-b - np.log1p(((x - a) * np.exp(-b)) ** 2) for x in y), 2.0)


def ceiling(*y: float) -> Target:
    return Target(closed_forms.ceiling(list(y)), closed_forms.ceiling_answer(y))


def proportion(prior: float, tries: int, successes: int) -> Target:
    @fo.model
    def model():
        fo.observe("y", dist.Binomial(tries, fo.sample("p", dist.Beta(prior, prior))), successes)

    posterior = stats.beta(prior + successes, prior + tries - successes)
    evidence = stats.betabinom.logpmf(successes, tries, prior, prior)
    return Target(model(), {"p": (posterior.mean(), posterior.std()), "log_evidence": evidence})


def switchpoint(counts: np.ndarray) -> Target:
    """The last row of an early Poisson rate."""
    rows = np.arange(len(counts))

    @fo.model
    def model():
        switch = fo.sample("switch", dist.DiscreteUniform(0, len(counts) - 1))
        early, late = fo.sample("rates", dist.Exponential(1), shape=2)
        fo.observe("counts", dist.Poisson(np.where(rows <= switch, early, late)), counts)

    log_mass = -np.log(len(counts)) - special.gammaln(counts + 1).sum()
    before = counts.cumsum()
    for total, length in ((before, rows + 1), (before[-1] - before, rows[::-1])):
        log_mass = log_mass + special.gammaln(total + 1) - (total + 1) * np.log1p(length)
    return Target(model(), weighted(log_mass, switch=rows), WITHOUT_GRADIENT)


def selection(rows: int, columns: int) -> Target:
    """A regression in which an indicator turns each predictor on. Two predictors are near twins."""
    x = noise(2, rows * columns).reshape(rows, columns)
    x[:, 1] = x[:, 0] + 0.2 * x[:, 1]
    y = x[:, 0] + noise(3, rows)

    @fo.model
    def model():
        on = fo.sample("on", dist.Bernoulli(0.5), shape=columns)
        w = fo.sample("w", dist.Normal(0, 1), shape=columns)
        fo.observe("y", dist.Normal(x @ (on * w), 1), y)

    on = np.array(list(itertools.product((0, 1), repeat=columns)))
    laws = (stats.multivariate_normal(cov=np.eye(rows) + (x * some) @ x.T) for some in on)
    log_mass = np.array([law.logpdf(y) for law in laws]) - columns * np.log(2)
    answer = weighted(log_mass, size=on.sum(1), lead=on[:, 0] - on[:, 1])

    def derive(post):
        return {"size": post["on"].sum(-1), "lead": 1.0 * post["on"][..., 0] - post["on"][..., 1]}

    return Target(model(), answer, WITHOUT_GRADIENT, derive)


def level(step: float, rows: int = 200, shift: float = 0, outlier: float = 0) -> Target:
    """A random walk read with unit noise. Three quarters through, the readings may go wrong."""
    y = noise(4, rows, step).cumsum() + noise(5, rows)
    y[rows * 3 // 4 :] += shift
    y[rows * 3 // 4] += outlier

    @fo.model
    def model(y):
        def row(x, reading):
            x = fo.sample("x", dist.Normal(x, step))
            fo.observe("y", dist.Normal(x, 1), reading)
            return x

        fo.scan(row, fo.sample("first", dist.Normal(0, 1)), y)

    kalman = exact.local_level(y, start=(0, np.hypot(1, step)), step=step, noise=1)
    answer = {"x": (kalman.mean[-1], kalman.sd[-1]), "log_evidence": kalman.log_evidence}
    return Target(model(y), answer, ("ParticleFilter",))


def coal() -> np.ndarray:
    return pd.read_csv(ROOT / "data/coal.csv").disasters.to_numpy()


Kinds = dict[str, dict[str, Callable[[], Target]]]

# The verdicts were developed against these.
TUNED: Kinds = {
    "Healthy": {
        "golf": lambda: book("golf_logistic"),
        "radon": lambda: book("radon", ("NUTS",)),
        "regression": lambda: regression(60, 8),
        "skewed rate": lambda: rate(0, 1, 0),
        "non-centred hierarchy": lambda: hierarchy(noise(6, 8, 1.3), 1, 1, is_centred=False),
        "level": lambda: level(0.3),
        "quick level": lambda: level(1.5, rows=100),
    },
    "Separate modes": {
        "mirrored modes": lambda: modes(2, (0.5, 3, 0.5), (0.5, -3, 0.5)),
        "unequal masses": lambda: modes(4, (0.9, 3, 0.5), (0.1, -3, 0.5)),
        "thin and high": thin_mode,
        "narrow and heavy": lambda: modes(4, (0.9, -3, 0.3), (0.1, 3, 1)),
        "narrow and remote": lambda: modes(10, (0.9, -3, 0.3), (0.1, 3, 1)),
        "small basin": lambda: modes(20, (0.9, -4, 0.65), (0.1, 4, 1)),
        "one is empty": lambda: modes(3, (1, 3, 0.3), (1e-12, -3, 0.3)),
        "spike in a slab": lambda: modes(3, (0.5, 0, 0.05), (0.5, 0, 2)),
    },
    "Funnels": {
        "mild funnel": lambda: hierarchy(noise(6, 8, 1.3), 1, 1),
        "extreme funnel": lambda: hierarchy(noise(7, 9), 1, 3),
        "vanishing noise": lambda: vanishing_noise(9, 3),
        "inverted funnel": lambda: hierarchy(noise(8, 8, 2), 0.1, 1, is_centred=False),
    },
    "Heavy tails": {
        "Cauchy": lambda: heavy_tails(1, 2),
        "Student": lambda: heavy_tails(3, 5),
        "outliers": lambda: outliers(-3, -2.6, 0.4, 2.9, 3.2),
    },
    "Ridges": {
        "banana": lambda: plane(lambda a, b: -2 * (b - a * a) ** 2),
        "product": lambda: plane(lambda a, b: -2 * (a * b - 1) ** 2),
        "ring": lambda: plane(lambda a, b: -((a * a + b * b - 9) ** 2) / 2),
    },
    "Boundaries": {
        "ceiling": lambda: ceiling(6, 3, 4, 5),
        "no successes": lambda: proportion(0.5, 20, 0),
    },
    "Discrete latents": {
        "coal": lambda: switchpoint(coal()),
        "selection": lambda: selection(20, 4),
    },
    "Label switching": {
        "equal weights": lambda: clusters((-2, 2), 0.5),
        "unequal weights": lambda: clusters((-2, 2), 0.47),
        "ordered": lambda: clusters((-2, 2), 0.3, is_ordered=True),
    },
    "Surprising series": {
        "level shift": lambda: level(0.03, shift=3),
        "small level shift": lambda: level(0.1, shift=2),
        "outlier": lambda: level(0.3, outlier=12),
        "tiny state noise": lambda: level(0.001),
        "slow drift": lambda: level(0.005, rows=300, shift=0.5),
    },
}

# These were first run when the verdicts were fixed. If one guides a change, move it to `TUNED`.
HELD_OUT: Kinds = {
    "Healthy": {
        "golf angle": lambda: book("golf_geometric"),
        "small regression": lambda: regression(30, 3),
        "centred hierarchy": lambda: hierarchy(noise(9, 10, 2), 0.3, 1),
        "long level": lambda: level(0.5, rows=300),
    },
    "Separate modes": {
        "three modes": lambda: modes(
            2, (0.6, [4, 0], 0.4), (0.3, [-2, 3], 0.8), (0.1, [-2, -4], 0.2)
        ),
        "thin and heavy": lambda: thin_mode(6, 0.999, 0.7),
        "narrow in 14 dimensions": lambda: modes(14, (0.5, 5, 0.4), (0.5, -4, 0.8)),
        "on one side": lambda: modes(3, (0.4, 2, 0.4), (0.6, 6, 0.4)),
    },
    "Funnels": {
        "twenty groups": lambda: hierarchy(noise(10, 20, 1.2), 1, 2),
        "six vanishing readings": lambda: vanishing_noise(6, 4),
        "three groups": lambda: hierarchy(noise(11, 3), 1, 4),
    },
    "Heavy tails": {
        "t with 1.5 degrees": lambda: heavy_tails(1.5, 4),
        "two camps": lambda: outliers(-2.2, -2, -1.9, 2, 2.3, 2.4),
    },
    "Ridges": {
        "wave": lambda: plane(lambda a, b: -8 * (b - 2 * np.sin(a)) ** 2),
        "sum of exponentials": lambda: plane(lambda a, b: -8 * (np.logaddexp(a, b) - 1) ** 2),
    },
    "Boundaries": {
        "ceiling of many": lambda: ceiling(*np.linspace(0.1, 2, 12)),
        "all successes": lambda: proportion(0.3, 5, 5),
    },
    "Discrete latents": {
        "two changes": lambda: switchpoint(
            np.random.default_rng(12).poisson(np.repeat([4, 2, 0.8], 25))
        ),
        "wider selection": lambda: selection(40, 6),
    },
    "Label switching": {
        "overlapping": lambda: clusters((-1, 1), 0.5),
        "swapped is empty": lambda: clusters((-3, 2), 0.2),
    },
    "Surprising series": {
        "level drop": lambda: level(0.05, rows=120, shift=-4),
        "mild outlier": lambda: level(0.2, rows=100, outlier=-7),
        "slow fall": lambda: level(0.004, rows=360, shift=-0.7),
    },
}
