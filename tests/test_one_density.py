"""Every method, LOO and the filter use one density, and it is accurate."""

import mpmath as mp
import numpy as np
import pytest
from scipy import special, stats
from scipy.special import erf, expit, ndtr

import foerster as fo
from foerster import dist
from tests.models import ROOT, golf_geometric

pytestmark = pytest.mark.filterwarnings("ignore::foerster.InferenceWarning")
mp.mp.dps = 400

# A chance as a model writes it, given its library's functions.
NUMPY = {"F": ndtr, "exp": np.exp, "erf": erf, "tanh": np.tanh, "expit": expit, "np": np}
MPMATH = {"F": mp.ncdf, "exp": mp.exp, "erf": mp.erf, "tanh": mp.tanh, "expit": mp.sigmoid}
CHANCES = [
    "F(x)", "expit(3 * x)", "2 * F(x) - 1", "F(x) - F(-x - 1)", "erf(x)", "tanh(2 * x)",
    "0.5 * (1 + erf(x))", "(tanh(2 * x) + 1) / 2", "1 - exp(-3 * x)", "exp(-exp(-3 * x))",
    "1 / (1 + exp(-3 * x))", "exp(3 * x) / (1 + exp(3 * x))", "x**30 / (2 + x**30)",
    "0.25 + 0.75 * F(x)", "x / 80 + (1 - x / 80) * expit(3 * x)", "1 - F(-x)",
    "(2 * F(x) - 1) * (F(2 * x) - F(-x))", "1 - (1 - F(x)) * (1 - expit(x))",
]  # fmt: skip


@pytest.mark.parametrize("chance", CHANCES)
@pytest.mark.parametrize("outcome", [0, 1])
def test_a_chance_that_rounds_to_one_has_one_accurate_density(chance, outcome):
    """With a prior this narrow, the evidence is the likelihood at x = 20."""
    p = eval(chance, MPMATH | {"x": mp.mpf(20)})
    expected = float(mp.log(1 - p))

    @fo.model
    def model():
        x = fo.sample("x", dist.Normal(0, 1), shape=2)
        p = eval(chance, NUMPY | {"x": 20 + 1e-9 * x})[[1]]
        fo.observe("y", dist.Bernoulli(1 - p if outcome else p), [outcome])

    close = pytest.approx(expected, abs=1e-5)
    for method in (fo.SMC(particles=200, bridge=False), fo.ParticleFilter(200)):
        assert fo.infer(model(), method, seed=1).log_evidence == close
    for method in (fo.NUTS(20, chains=1), fo.Metropolis(20, chains=1)):
        post = fo.infer(model(), method, seed=1)
        assert post.log_likelihood()["y"] == close
        assert "rounds" not in repr(post.verdict)
        # The chains leave out constants, but this likelihood has none that varies.
        assert np.ptp(post.stats["lp"] + 0.5 * (post["x"] ** 2).sum(-1)) < 1e-5
    assert post.loo().elpd == close


@pytest.mark.parametrize("method", [fo.NUTS(), fo.Metropolis(), fo.SMC()], ids=repr)
def test_the_angle_formula_fits_a_million_putts(method):
    putts = np.genfromtxt(ROOT / "data/golf_broadie.csv", delimiter=",", names=True)
    distance, tries, successes = (putts[name] for name in ("distance", "tries", "successes"))
    sigma = np.linspace(0.0200, 0.0205, 1001)
    miss = 2 * ndtr(-np.arcsin(1.285 / 12 / distance) / sigma[:, None])
    weights = special.softmax(stats.binom.logpmf(tries - successes, tries, miss).sum(1))
    mean = weights @ sigma
    post = fo.infer(golf_geometric(distance, tries, successes), method, seed=1)
    fo.check(post, {"sigma": (mean, np.sqrt(weights @ (sigma - mean) ** 2))})
    assert post.verdict.ok


def test_a_chance_that_cannot_be_kept_from_rounding_fails_the_verdict():
    @fo.model
    def model():
        x = fo.sample("x", dist.Normal(20, 1), init=5.0)
        fo.observe("y", dist.Binomial(10**6, np.sqrt(ndtr(x))), 10**6 - 1)
        fo.observe("z", dist.Normal(x, 0.1), 20)

    assert "rounds to 1" in repr(fo.infer(model(), fo.Metropolis(), seed=1).verdict)


def log_choose(n, k):
    return mp.loggamma(n + 1) - mp.loggamma(k + 1) - mp.loggamma(n - k + 1)


def log_beta(a, b):
    return mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)


LARGE = {
    dist.Poisson: (
        lambda x, m: x * mp.log(m) - m - mp.loggamma(x + 1),
        [(1e12, 1e12), (1e15, 1e15 + 3e7), (2e6, 3.0), (0, 1e12), (3, 2.5)],
    ),
    dist.Binomial: (
        lambda x, n, p: log_choose(n, x) + x * mp.log(p) + (n - x) * mp.log1p(-p),
        [(3e11, 1e12, 0.3), (1e12, 1e12, 1 - 1e-12), (1e12 - 5, 1e12, 1 - 1e-11), (4, 1e15, 1e-15)],
    ),
    dist.NegativeBinomial: (
        lambda x, m, a: (
            log_choose(x + a - 1, x) + a * mp.log(a / (a + m)) + x * mp.log(m / (a + m))
        ),
        [(1e12, 1e12, 0.5), (1e12, 2e12, 30), (1e12, 1e12, 1e12), (1e12, 1e12, 1e20), (0, 1e12, 2)],
    ),
    dist.BetaBinomial: (
        lambda x, n, a, b: log_choose(n, x) + log_beta(a + x, b + n - x) - log_beta(a, b),
        [(3e11, 1e12, 2, 5), (0, 1e12, 0.5, 0.5), (3e11, 1e12, 3e11, 7e11), (1e12, 1e12, 3, 1)],
    ),
    dist.Gamma: (
        lambda x, a, r: a * mp.log(r) + (a - 1) * mp.log(x) - r * x - mp.loggamma(a),
        [(1, 1e12, 1e12), (2, 0.5, 1)],
    ),
    dist.Beta: (
        lambda x, a, b: (a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x) - log_beta(a, b),
        [(0.25, 1e12, 3e12), (1e-12, 0.5, 1e12)],
    ),
}


@pytest.mark.parametrize("family", LARGE)
def test_large_counts_keep_their_digits(family):
    formula, cases = LARGE[family]
    x, *parameters = np.array(cases).T
    expected = [float(formula(*map(mp.mpf, case))) for case in cases]
    np.testing.assert_allclose(family(*parameters).logpdf(x), expected, rtol=1e-9, atol=1e-8)


def test_a_large_multinomial_is_a_binomial():
    found = dist.Multinomial(1e12, [0.25, 0.75]).logpdf([2.5e11, 7.5e11])
    assert found == pytest.approx(dist.Binomial(1e12, 0.25).logpdf(2.5e11), abs=1e-8)


@pytest.mark.parametrize("in_scan", [False, True])
def test_the_rate_of_huge_counts_is_fitted(in_scan):
    counts = 1e15 + np.array([3e7, -1e7, 4e7])

    @fo.model
    def model(counts):
        rate = 1e15 + 1e8 * fo.sample("z", dist.Normal(0, 1))
        if in_scan:
            fo.scan(lambda _, y: fo.observe("y", dist.Poisson(rate), y), 0, counts)
        else:
            fo.observe("y", dist.Poisson(rate), counts)

    post = fo.infer(model(counts), seed=1)
    fo.check(post, {"z": (0.2 * 30 / 31, 31**-0.5)})
    assert post.verdict.ok


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("in_model", [np.log, fo.math.log])
def test_data_within_rounding_of_a_limit_are_at_it(dtype, in_model):
    limits = np.arange(20, 143) / 10

    @fo.model
    def model(t):
        m, y = fo.sample("m", dist.Normal(0, 1)), in_model(t)
        fo.observe("above", dist.Censored(dist.Normal(m, 1), None, np.log(limits)), y)
        fo.observe("below", dist.Censored(dist.Normal(m, 1), np.log(limits)), y)
        fo.observe("inside", dist.Truncated(dist.Normal(m, 1), np.log(limits)), y)

    post = fo.infer(model(limits.astype(dtype)), fo.NUTS(10, chains=1), seed=1)
    found, z = post.log_likelihood(), np.log(limits) - post["m"][..., None]
    np.testing.assert_allclose(found["above"], special.log_ndtr(-z), atol=1e-6)
    np.testing.assert_allclose(found["below"], special.log_ndtr(z), atol=1e-6)
    assert np.isfinite(found["inside"]).all()


def carried_over(x, d):
    return fo.scan(lambda state, row: row + d * state, 0.0, x, keep=True)


def saturated_in_the_step(x, d, s):
    return fo.scan(lambda state, row: (row + d * state) ** s, 0.0, x, keep=True)


CURVES = [
    "(x + d * lag) ** s", "1 / (1 + (x / k) ** -s)", "np.sqrt(x + d * lag)",
    "np.exp(s * np.log(x + d * lag))", "np.exp(s * np.log(x))", "(1 - np.exp(-k * x)) ** s",
    "1 / (1 + k / x)", "expit(s * (np.log(x) - np.log(k)))", "ndtr(np.log(x / k) / s)",
    "np.exp(-((x / k) ** s))", "special.gammainc(s, x / k)", "np.hypot(d * x, k * lag)",
    "(np.stack([x, lag], 1) @ np.stack([d, k])) ** s", "carried_over(x, d) ** s",
    "saturated_in_the_step(x, d, s)", "np.convolve(x, d ** np.arange(3))[: len(x)] ** s",
    "np.exp(-np.sqrt((((x[:, None] - x) / k) ** 2))).mean(1)", "np.cbrt(d * x)",
    "np.sqrt((((x + d)[:, None] * k - (x + d) * k) ** 2)).mean(1)", "np.tanh(k / (d * x))",
    "np.exp(s * np.log(np.maximum(x - k, 0)))", "np.arcsin(np.exp(-k * x))",
]  # fmt: skip


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("rows", [6, 5000])
def test_a_row_that_is_constant_in_a_latent_has_no_gradient_in_it(curve, rows):
    rows = min(rows, 60) if "None" in curve else rows
    x = np.random.default_rng(0).uniform(0.5, 2, rows) * (np.arange(rows) % 6 > 1)

    @fo.model
    def model(x, lag):
        d, k, s = (fo.sample(name, dist.LogNormal(0, 1)) for name in "dks")
        names = globals() | {"x": x, "lag": lag, "d": d, "k": k, "s": s}
        fo.observe("y", dist.Normal(eval(curve, names), 1), np.cos(np.arange(rows)))

    density, theta = fo.log_density(model(x, np.append(0, x[:-1]))), [-1, -0.2, -0.5]
    up, down = (density(theta + h * np.eye(3)) for h in (1e-6, -1e-6))
    slopes = density.gradient(theta)
    assert np.isfinite(slopes).all()
    np.testing.assert_allclose(slopes, (up - down) / 2e-6, rtol=1e-5, atol=1e-5)


def log_chance(chance, z, outcome):
    @fo.model
    def model():
        p = chance(fo.sample("z", dist.Flat()))
        fo.observe("y", dist.Categorical(p) if p.ndim else dist.Bernoulli(p), outcome)

    return fo.log_density(model())([z])


@pytest.mark.parametrize(
    "chance",
    [
        lambda z: 0.5 * (1 + special.erf(z / np.sqrt(2))),
        lambda z: 0.5 + 0.5 * special.erf(z / np.sqrt(2)),
        lambda z: 0.5 * special.erfc(-z / np.sqrt(2)),
    ],
)
def test_a_probit_by_the_error_function_keeps_both_tails(chance):
    assert log_chance(chance, -20, 1) == pytest.approx(special.log_ndtr(-20))
    assert log_chance(chance, 20, 0) == pytest.approx(special.log_ndtr(-20))


@pytest.mark.parametrize("cdf", [special.ndtr, special.expit])
@pytest.mark.parametrize("z", [-30, 0.3, 30])
def test_a_difference_of_cumulative_chances_keeps_both_tails(cdf, z):
    def classes(z):
        return np.stack([1 - cdf(z + 0.5), cdf(z + 0.5) - cdf(z - 0.5), cdf(z - 0.5)])

    expected = np.log(cdf(0.5 - abs(z)) - cdf(-0.5 - abs(z)))
    assert log_chance(classes, z, 1) == pytest.approx(expected, rel=1e-12)


def test_a_chance_that_cancels_to_zero_fails_the_verdict():
    rng = np.random.default_rng(0)
    x = np.append(6, rng.normal(size=3000))
    y = np.append(1, np.digitize(2 * x[1:] + rng.normal(size=3000), [0, 1]))

    @fo.model
    def ordered(x, y):
        below = special.ndtr(np.array([0, 1]) - fo.sample("b", dist.Normal(0, 3)) * -x[:, None])
        padded = np.concatenate([np.zeros((len(x), 1)), below, np.ones((len(x), 1))], 1)
        fo.observe("y", dist.Categorical(np.diff(padded)), 2 - y)

    with pytest.warns(fo.InferenceWarning, match="rounds to 0"):
        fo.infer(ordered(x, y), fo.Metropolis(draws=500, chains=2), seed=1)


@pytest.mark.parametrize(
    ("limit", "stored"),
    [(0.3, lambda y: np.minimum(y + 100, 100.3) - 100)]
    + [(x, lambda y, x=x: np.minimum(y, x).astype(np.float32).tolist()) for x in (0.1, 0.7)],
)
def test_censoring_survives_a_shift_and_a_widening(limit, stored):
    y, d = np.random.default_rng(0).normal(size=50), dist.Censored(dist.Normal(0, 1), None, limit)
    assert np.allclose(d.logpdf(stored(y)), d.logpdf(np.minimum(y, limit)), atol=1e-5)


@pytest.mark.parametrize("a", [1e12, 1e15])
def test_large_shapes_keep_their_digits(a):
    assert dist.Dirichlet([a, a]).logpdf([0.5, 0.5]) == pytest.approx(dist.Beta(a, a).logpdf(0.5))
    assert dist.InverseGamma(a, a).logpdf(1) == pytest.approx(np.log(a / (2 * np.pi)) / 2)
