"""Edge values that must be right, and mistakes that must be refused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import foerster as fo
from foerster import dist

INF = np.inf


@pytest.mark.parametrize(
    "d, x, expected",
    [
        (dist.Binomial(1, 1), 1, 0),
        (dist.Binomial(5, 0), 0, 0),
        (dist.Binomial(0, 0.5), 0, 0),
        (dist.Poisson(0), [0, 1, 0.5], [0, -INF, -INF]),
        (dist.NegativeBinomial(0, 2), 0, 0),
        (dist.Binomial(152, logit=40), 24, -5056.12894),
        (dist.Binomial(3, log_q=-900), 2, np.log(3) - 900),
        (dist.Binomial(3, log_p=-900), 1, np.log(3) - 900),
        (dist.Beta(1, 8), 0, 2.0794415),
        (dist.Gamma([1, 2], 3), 0, [np.log(3), -INF]),
        (dist.Weibull(1, 2), 0, -np.log(2)),
        (dist.LogNormal(), [0, INF], -INF),
        (dist.Uniform(0.5, 1), [0.7, 2], [0.6931472, -INF]),
        (dist.NegativeBinomial(np.exp(4), 6e16), 39, -5.2299103),
        (dist.BetaBinomial(9, 1e17, 1e17), 3, stats.binom(9, 0.5).logpmf(3)),
        (dist.Truncated(dist.Normal(1.35, 0.01), -20, -1), -15, -1308989.935),
        (dist.OrderedLogistic(900, [0, 1]), 0, -900),
        (dist.Categorical(np.float32([0.1, 0.2, 0.7])), [2, 3], [np.log(0.7), -INF]),
        (dist.Dirichlet([1, 1, 1]), [[0, 0.5, 0.5], [0.5, 0.5, 0.5]], [np.log(2), -INF]),
        (dist.Ordered(dist.Uniform()), [[0.1, 0.2], [0.2, 0.1]], [np.log(2), -INF]),
        (dist.Mixture([0, 1], dist.Normal([0, 1])), 1, stats.norm.logpdf(0)),
    ],
)
def test_edge_values(d, x, expected):
    assert_allclose(d.logpdf(x), expected, rtol=1e-7)


def test_the_cauchy_tail():
    assert_allclose(dist.Cauchy(0, 1).logcdf(-1e16), -37.986091)


def test_draws_stay_off_the_edges():
    draws = dist.Beta(0.01, 0.01).simulate(10_000, seed=1)
    assert draws.min() > 0 and draws.max() < 1
    for d in (dist.Gamma(1e-3, 1), dist.Dirichlet([1e-3] * 3), dist.LKJCholesky(3, 1e-3)):
        assert np.isfinite(d.logpdf(d.simulate(1000, seed=1))).all()


class Rayleigh(dist.Distribution):
    parameters = {"sigma": dist.positive}
    support = dist.positive

    def log_density(self, x):
        return np.log(x / self.sigma**2) - 0.5 * (x / self.sigma) ** 2

    def log_cdf(self, x):
        return np.log(-np.expm1(-0.5 * (x / self.sigma) ** 2))


class Misspelt(dist.Distribution):
    def logdensity(self, x):
        return -x


def test_a_distribution_of_ones_own():
    assert_allclose(Rayleigh(2).logpdf([-1, 3]), stats.rayleigh(0, 2).logpdf([-1, 3]))
    draws = dist.Truncated(Rayleigh(2), 1).simulate(5000, seed=2)
    assert stats.kstest(draws**2, stats.expon(1, 8).cdf).pvalue > 1e-6


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda: dist.Normal(0, [1, -2]), "sigma must be a number above 0, but is -2 at index 1"),
        (lambda: dist.Uniform(1, 1), "high - low must be a number above 0"),
        (lambda: dist.DiscreteUniform(3, 2), "upper - lower"),
        (lambda: dist.DiscreteUniform(0, 2.5), "whole number"),
        (lambda: dist.Truncated(dist.Normal(), 2, 1), "upper - lower"),
        (lambda: dist.Truncated(dist.Normal(), np.nan), "upper - lower"),
        (lambda: dist.Truncated(dist.Exponential(), upper=-1), "within the support"),
        (lambda: dist.Truncated(dist.Normal, 0), "needs a distribution"),
        (lambda: dist.Categorical([0.5, 0.6]), "p must be probabilities"),
        (lambda: dist.Categorical([-0.5, 1.5]), "p must be probabilities"),
        (lambda: dist.Categorical(0.5), r"has shape \(\)"),
        (lambda: dist.Dirichlet([1, 0]), "above 0"),
        (lambda: dist.OrderedLogistic(0, [1, 0]), "cutpoints must be increasing"),
        (lambda: dist.MvNormal(0, [[1, 2], [2, 1]]), "cov must be a symmetric, positive definite"),
        (lambda: dist.MvNormal(0, [[1, 0], [0.5, 1]]), "symmetric"),
        (lambda: dist.MvNormal(0, chol=[[1, 0.5], [0, 1]]), "lower triangular"),
        (lambda: dist.MvNormal([0, 0, 0], np.eye(2)), r"shape \(2, 2\) and mu has shape \(3,\)"),
        (lambda: dist.MvNormal(0, np.eye(2)).logpdf([1]), r"shape \(2,\), not \(1,\)"),
        (lambda: dist.Binomial(3, 0.5, logit=0), "exactly one of p, logit"),
        (lambda: dist.LKJCholesky(1.5, 2), "n must be a whole number"),
        (lambda: dist.Mixture([0.5, 0.5], [dist.Normal()]), "2 weights and 1 components"),
        (lambda: dist.Mixture([0.5, 0.5], [dist.Normal(), dist.Poisson(1)]), "all discrete"),
        (lambda: dist.ZeroInflated(dist.Poisson(1), 0.5), "needs a distribution"),
        (lambda: dist.Ordered(dist.Poisson(1)), "continuous"),
        (lambda: dist.Ordered(dist.Normal([0, 1])).simulate(seed=1), "different distributions"),
        (lambda: dist.ZeroSumNormal().simulate(seed=1), "needs a length"),
        (lambda: dist.HalfFlat().simulate(seed=1), "improper"),
        (lambda: Rayleigh(), "no value for sigma"),
        (lambda: Rayleigh(sigam=1), "takes sigma, and got .*sigam"),
        (lambda: Rayleigh(1).simulate(seed=1), "no draw method"),
        (lambda: Misspelt().logpdf(1), "needs a method log_density"),
        (lambda: type("Own", (dist.Distribution,), {"parameters": ["a"]}), "must map names"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


def test_only_normalised_densities_count_as_proper():
    assert dist.Ordered(dist.Normal(np.zeros(3))).proper
    assert not dist.Ordered(dist.Normal([0, 1, 2])).proper
    assert not dist.Ordered(dist.Flat()).proper
    assert not dist.Mixture([0.5, 0.5], [dist.Normal(), dist.Flat()]).proper


def traced(likelihood, y):
    @fo.model
    def model(y):
        fo.observe("y", likelihood(fo.sample("s", dist.Exponential())), y)

    return model(y).trace()


@pytest.mark.parametrize(
    "likelihood, y, message",
    [
        (dist.Poisson, [1, 2.5], "whole number at least 0, but is 2.5 at index 1"),
        (lambda s: dist.BetaBinomial(3, s, s), [4], "at most 3, but is 4"),
        (lambda s: dist.Gamma(2, s), [1, 0], "above 0, but is 0 at index 1"),
        (lambda s: dist.Weibull(s, 1), [0], "above 0, but is 0"),
        (lambda s: dist.Censored(dist.Gamma(2, s), upper=3), [0], "above 0, but is 0"),
        (lambda s: dist.Censored(dist.Normal(s), upper=3), [4], "at most 3, but is 4"),
        (lambda s: dist.Poisson([1, 0]), [3, 3], "probability above 0, but is 3 at index 1"),
        (lambda s: dist.Categorical([0, 1]), 0, "probability above 0, but is 0"),
        (lambda s: dist.Beta(1, s), [0, 1], "below 1, but is 1 at index 1"),
        (lambda s: dist.Dirichlet([s, s]), [0, 1], "above 0, but is 0"),
        (lambda s: dist.Multinomial(3, [0.5, 0.5]), [[1, 2], [2, 2]], "sum to 3, .* at index 1"),
    ],
)
def test_impossible_outcomes(likelihood, y, message):
    with pytest.raises(ValueError, match=f"'y'.*{message}"):
        traced(likelihood, y)


@pytest.mark.parametrize(
    "likelihood, y",
    [
        (lambda s: dist.Gamma(1, s), [0, 1]),
        (lambda s: dist.Beta(1, s), [0, 0.5]),
        (lambda s: dist.ZeroInflated(0.5, dist.Gamma(s, 1)), [0, 1]),
        (lambda s: dist.Categorical(logit=[0, s]), np.ma.masked_invalid([1, np.nan])),
        (lambda s: dist.Gamma(s, 1), np.ma.masked_invalid([1, np.nan])),
        (lambda s: dist.MvNormal(s, s * np.eye(2)), np.ma.masked_invalid([[1, 2], [np.nan] * 2])),
    ],
)
def test_possible_outcomes_have_finite_gradients(likelihood, y):
    density = fo.log_density(traced(likelihood, y).model)
    assert np.isfinite(np.append(*density.value_and_grad([0.0]))).all()


def test_a_latent_with_point_masses_is_refused():
    model = fo.model(lambda: {"y": fo.sample("x", dist.Censored(dist.Normal(), 0))})
    with pytest.raises(TypeError, match="point masses"):
        fo.infer(model(), seed=1)


@pytest.mark.parametrize(
    "slip, message",
    [
        (lambda: dist.Normal(loc=0, scale=1), "Normal takes mu, sigma, and got loc, scale"),
        (lambda: dist.Bernoulli(logits=0), "takes p, logit, .* and got logits"),
        (lambda: dist.Normal(0, 1, size=3), "shape goes to fo.sample"),
        (lambda: dist.TruncatedNormal, "Give dist.Truncated a dist.Normal"),
        (lambda: dist.MultivariateNormal, "It has .*MvNormal"),
    ],
)
def test_another_librarys_name_is_answered_with_ours(slip, message):
    with pytest.raises((TypeError, AttributeError), match=message):
        slip()
