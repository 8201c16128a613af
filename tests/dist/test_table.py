"""Every distribution against SciPy, from one table."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import foerster as fo
from foerster import dist

INF, UNLIKELY = np.inf, 1e-6


class Law(NamedTuple):
    """A reference that SciPy lacks, put together from ones that it has."""

    pdf: Any
    cdf: Any
    sf: Any


def law(reference):
    if isinstance(reference, Law):
        return reference
    return Law(getattr(reference, "pmf", None) or reference.pdf, reference.cdf, reference.sf)


def truncated(reference, low, high, step=0):
    pdf, cdf, sf = law(reference)
    mass = sf(low - step) - sf(high)
    return Law(
        lambda x: np.where((x >= low) & (x <= high), pdf(x) / mass, 0),
        lambda x: np.clip((sf(low - step) - sf(x)) / mass, 0, 1),
        lambda x: np.clip((sf(x) - sf(high)) / mass, 0, 1),
    )


def censored(reference, low, high, step=0):
    pdf, cdf, sf = law(reference)
    return Law(
        lambda x: np.select(
            [x == low, x == high, (x > low) & (x < high)], [cdf(low), sf(high - step), pdf(x)]
        ),
        lambda x: np.select([x < low, x >= high], [0, 1], cdf(x)),
        lambda x: np.select([x < low, x >= high], [1, 0], sf(x)),
    )


def mixed(weights, *references):
    def mean(functions):
        return lambda x: sum(w * f(x) for w, f in zip(weights, functions))

    return Law(*map(mean, zip(*map(law, references))))


def listed(p):
    return stats.rv_discrete(values=(np.arange(len(p)), p))


def hurdle(psi, reference):
    both = mixed([psi, 1 - psi], reference, stats.randint(0, 1))
    return both._replace(pdf=lambda x: np.where(x == 0, 1 - psi, psi * reference.pdf(x)))


# A name, a function from real parameters to the distribution, their values, and the reference.
SCALARS = [
    ("Normal", dist.Normal, (0.3, 1.7), stats.norm(0.3, 1.7)),
    ("StudentT", dist.StudentT, (3.5, 1, 2), stats.t(3.5, 1, 2)),
    ("Cauchy", dist.Cauchy, (1, 2), stats.cauchy(1, 2)),
    ("Laplace", dist.Laplace, (0.4, 2), stats.laplace(0.4, 2)),
    ("Logistic", dist.Logistic, (1, 2), stats.logistic(1, 2)),
    ("Gumbel", dist.Gumbel, (1, 2), stats.gumbel_r(1, 2)),
    ("HalfNormal", dist.HalfNormal, (2,), stats.halfnorm(0, 2)),
    ("HalfStudentT", dist.HalfStudentT, (4, 2), truncated(stats.t(4, 0, 2), 0, INF)),
    ("HalfCauchy", dist.HalfCauchy, (2,), stats.halfcauchy(0, 2)),
    ("LogNormal", dist.LogNormal, (0.5, 0.7), stats.lognorm(0.7, 0, np.exp(0.5))),
    ("Exponential", dist.Exponential, (2,), stats.expon(0, 0.5)),
    ("Gamma", dist.Gamma, (2.5, 2), stats.gamma(2.5, 0, 0.5)),
    ("Gamma, small shape", dist.Gamma, (0.1, 2), stats.gamma(0.1, 0, 0.5)),
    ("InverseGamma", dist.InverseGamma, (3, 2), stats.invgamma(3, 0, 2)),
    ("Weibull", dist.Weibull, (1.5, 2), stats.weibull_min(1.5, 0, 2)),
    ("Beta", dist.Beta, (2, 0.7), stats.beta(2, 0.7)),
    ("Uniform", dist.Uniform, (-1.5, 2.25), stats.uniform(-1.5, 3.75)),
    ("Bernoulli", dist.Bernoulli, (0.3,), stats.bernoulli(0.3)),
    ("Binomial", lambda p: dist.Binomial(12, p), (0.3,), stats.binom(12, 0.3)),
    ("logit", lambda a: dist.Binomial(9, logit=a), (1,), stats.binom(9, special.expit(1))),
    ("log_p", lambda a: dist.Binomial(9, log_p=a), (-1,), stats.binom(9, np.exp(-1))),
    ("log_q", lambda a: dist.Binomial(9, log_q=a), (-1,), stats.binom(9, -np.expm1(-1))),
    ("BetaBinomial", lambda a, b: dist.BetaBinomial(9, a, b), (2, 3), stats.betabinom(9, 2, 3)),
    ("Poisson", dist.Poisson, (4.5,), stats.poisson(4.5)),
    ("NegativeBinomial", dist.NegativeBinomial, (6, 2), stats.nbinom(2, 0.25)),
    ("DiscreteUniform", lambda: dist.DiscreteUniform(-2, 5), (), stats.randint(-2, 6)),
    ("Categorical", lambda p: dist.Categorical([p, 0, 1 - p]), (0.2,), listed([0.2, 0, 0.8])),
    ("softmax", lambda *a: dist.Categorical(logit=a), (1, 0, 2),
     listed(special.softmax([1, 0, 2]))),
    ("OrderedLogistic", lambda eta, *c: dist.OrderedLogistic(eta, c), (0.5, -1, 0, 2),
     listed(np.diff(special.expit(np.array([-INF, -1, 0, 2, INF]) - 0.5)))),
    ("Truncated", lambda m, s, a, b: dist.Truncated(dist.Normal(m, s), a, b), (1, 2, -0.7, 2.2),
     stats.truncnorm(-0.85, 0.6, 1, 2)),
    ("Truncated, far right", lambda m: dist.Truncated(dist.Normal(m, 1), 60), (0,),
     stats.truncnorm(60, INF)),
    ("Truncated, far left", lambda m: dist.Truncated(dist.Normal(m, 1), -91, -90), (0,),
     stats.truncnorm(-91, -90)),
    ("Truncated, no quantile", lambda r: dist.Truncated(dist.Exponential(r), 900), (2,),
     stats.expon(900, 0.5)),
    ("Truncated at the median", lambda nu, m: dist.Truncated(dist.StudentT(nu, m, 2), 0), (3, 0),
     truncated(stats.t(3, 0, 2), 0, INF)),
    ("Truncated Cauchy", lambda m: dist.Truncated(dist.Cauchy(m, 2), upper=1), (1,),
     truncated(stats.cauchy(1, 2), -INF, 1)),
    ("Truncated Gamma", lambda a, b: dist.Truncated(dist.Gamma(a, b), -1, 3), (2, 1),
     truncated(stats.gamma(2), 0, 3)),
    ("Truncated LogNormal", lambda m: dist.Truncated(dist.LogNormal(m), upper=3), (0,),
     truncated(stats.lognorm(1), 0, 3)),
    ("Truncated Poisson", lambda r: dist.Truncated(dist.Poisson(r), 1), (1.5,),
     truncated(stats.poisson(1.5), 1, INF, 1)),
    ("Truncated count", lambda m: dist.Truncated(dist.NegativeBinomial(m, 2), 1.5, 7), (6,),
     truncated(stats.nbinom(2, 0.25), 2, 7, 1)),
    ("Truncated mixture",
     lambda m: dist.Truncated(dist.Mixture([0.3, 0.7], dist.Normal([m, 2], 1)), -2), (-1,),
     truncated(mixed([0.3, 0.7], stats.norm(-1), stats.norm(2)), -2, INF)),
    ("Censored", lambda m, s: dist.Censored(dist.Normal(m, s), -1, 2), (0.5, 2),
     censored(stats.norm(0.5, 2), -1, 2)),
    ("Censored Weibull", lambda a, b: dist.Censored(dist.Weibull(a, b), upper=2), (1.5, 2),
     censored(stats.weibull_min(1.5, 0, 2), -INF, 2)),
    ("Censored Poisson", lambda r: dist.Censored(dist.Poisson(r), 2, 6), (4,),
     censored(stats.poisson(4), 2, 6, 1)),
    ("Mixture", lambda w, m, a: dist.Mixture([w, 1 - w], [dist.Normal(m), dist.Gamma(a, 1)]),
     (0.3, -1, 3), mixed([0.3, 0.7], stats.norm(-1), stats.gamma(3))),
    ("Mixture, batched", lambda *r: dist.Mixture([0.2, 0.3, 0.5], dist.Poisson(r)), (1, 4, 9),
     mixed([0.2, 0.3, 0.5], *map(stats.poisson, (1, 4, 9)))),
    ("ZeroInflated", lambda psi, r: dist.ZeroInflated(psi, dist.Poisson(r)), (0.7, 2),
     mixed([0.7, 0.3], stats.poisson(2), stats.randint(0, 1))),
    ("hurdle", lambda psi, m: dist.ZeroInflated(psi, dist.LogNormal(m)), (0.7, 0),
     hurdle(0.7, stats.lognorm(1))),
    ("count hurdle", lambda psi, r: dist.ZeroInflated(psi, dist.Truncated(dist.Poisson(r), 1)),
     (0.7, 2), mixed([0.7, 0.3], truncated(stats.poisson(2), 1, INF, 1), stats.randint(0, 1))),
]  # fmt: skip

COV = np.array([[2, 0.6, -0.3], [0.6, 1, 0.2], [-0.3, 0.2, 0.5]])
PLANE = np.eye(4) - 0.25


def lkj_in_three(factor, eta=2.5):
    """The density of R by equation 16 of Lewandowski et al., times |dR/dL| = L₂₂."""
    shapes = eta + np.array([0.5, 0])
    scale = ((special.betaln(shapes, shapes) + (2 * shapes - 1) * np.log(2)) * [2, 1]).sum()
    return (eta - 1) * np.linalg.slogdet(factor @ factor.T)[1] + np.log(factor[1, 1]) - scale


# As above, with the log density, and then a function of a draw with the CDF that it must follow.
VECTORS = [
    ("Dirichlet", lambda *a: dist.Dirichlet(a), (2, 0.7, 3), stats.dirichlet([2, 0.7, 3]).logpdf,
     lambda x: x[:, 0] + x[:, 1], stats.beta(2.7, 3).cdf),
    ("Multinomial", lambda p: dist.Multinomial(9, [p, 0, 0.7 - p, 0.3]), (0.2,),
     stats.multinomial(9, [0.2, 0, 0.5, 0.3]).logpmf,
     lambda x: x[:, 0] + x[:, 3], stats.binom(9, 0.5).cdf),
    ("MvNormal", lambda m, s: dist.MvNormal([m, 0, 2], s * COV), (1, 2),
     stats.multivariate_normal([1, 0, 2], 2 * COV).logpdf,
     lambda x: x.sum(1), stats.norm(3, np.sqrt(2 * COV.sum())).cdf),
    ("chol", lambda m, s: dist.MvNormal(m, chol=s * np.linalg.cholesky(COV)), (1, 2),
     stats.multivariate_normal([1, 1, 1], 4 * COV).logpdf,
     lambda x: x.sum(1), stats.norm(3, np.sqrt(4 * COV.sum())).cdf),
    ("LKJCholesky", lambda eta: dist.LKJCholesky(3, eta), (2.5,), lkj_in_three,
     lambda x: (x[:, 1] * x[:, 2]).sum(1), stats.beta(3, 3, -1, 2).cdf),
    ("ZeroSumNormal", lambda s: dist.ZeroSumNormal(s, 4), (2,),
     stats.multivariate_normal(cov=4 * PLANE, allow_singular=True).logpdf,
     lambda x: x[:, 3], stats.norm(0, np.sqrt(3)).cdf),
    ("Ordered", lambda s: dist.Ordered(dist.HalfNormal(s), 4), (2,),
     lambda x: stats.halfnorm(0, 2).logpdf(x).sum() + np.log(24),
     lambda x: stats.halfnorm(0, 2).cdf(x[:, 1]), stats.beta(2, 3).cdf),
    ("Mixture of vectors",
     lambda m: dist.Mixture([0.3, 0.7], dist.MvNormal([[m, 0, 0], [3, 1, 1]], COV)), (-1,),
     lambda x: np.log(0.3 * stats.multivariate_normal([-1, 0, 0], COV).pdf(x)
                      + 0.7 * stats.multivariate_normal([3, 1, 1], COV).pdf(x)),
     lambda x: x[:, 0], mixed([0.3, 0.7], stats.norm(-1, 2**0.5), stats.norm(3, 2**0.5)).cdf),
]  # fmt: skip


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=[row[0] for row in rows])


def assert_follows(draws, cdf):
    """Kolmogorov and Smirnov's test, which is conservative where values tie."""
    points, ties = np.unique(draws, return_counts=True)
    distance = abs(np.cumsum(ties) / len(draws) - cdf(points)).max()
    assert stats.kstwo(len(draws)).sf(distance) > UNLIKELY


def test_the_table_is_complete():
    tested = {type(make(*values)).__name__ for _, make, values, *_ in SCALARS + VECTORS}
    public = {name for name in dist.__all__ if hasattr(getattr(dist, name), "logpdf")}
    assert public - tested == {"Distribution", "Flat", "HalfFlat"}


@each(SCALARS)
def test_scalar(row):
    name, make, values, reference = row
    d, (pdf, cdf, sf) = make(*values), law(reference)
    draws = d.simulate(20_000, seed=1)
    assert_follows(draws, cdf)
    x = np.concatenate([draws[:40], [-7, -0.5, 0.5, 1.25, 2, 30]])
    with np.errstate(divide="ignore"):
        log_pdf = reference.logpdf(x) if hasattr(reference, "logpdf") else np.log(pdf(x))
    assert_allclose(d.logpdf(x), log_pdf, rtol=1e-10, atol=1e-10)
    if name != "BetaBinomial":
        assert_allclose(np.exp(d.logcdf(x)), cdf(x), rtol=1e-9, atol=1e-14)
        assert_allclose(np.exp(d.logsf(x)), sf(x), rtol=1e-9, atol=1e-14)
        assert d.logcdf([-INF, INF]).tolist() == d.logsf([INF, -INF]).tolist() == [-INF, 0]


@each(VECTORS)
def test_vector(row):
    _, make, values, logpdf, statistic, cdf = row
    d = make(*values)
    draws = d.simulate(20_000, seed=1)
    assert_follows(statistic(draws), cdf)
    assert_allclose(d.logpdf(draws[:20]), [logpdf(x) for x in draws[:20]], rtol=1e-10)


@each(SCALARS + VECTORS)
def test_density_and_gradient_in_a_model(row):
    name, make, values, *_ = row
    d = make(*values)
    data = d.simulate(12, seed=2)
    movable = not (d.support.discrete or d.support.atoms)

    @fo.model
    def model(data):
        shift = fo.sample("shift", dist.Normal(), shape=len(values) + 1)
        d = make(*(value + shift[i] for i, value in enumerate(values)))
        fo.observe("y", d, data)
        if movable:
            fo.sample("x", d, shape=(2, *d.event_shape))

    density = fo.log_density(model(data))
    theta = np.random.default_rng(3).normal(size=density.size)
    theta[: len(values)] = 0
    steps = 1e-6 * np.eye(len(theta))
    found, slopes = density.value_and_grad([theta, *(theta + steps), *(theta - steps)])
    up, down = np.split(found[1:], 2)
    assert np.isfinite(found).all() and np.isfinite(slopes).all()
    assert_allclose(slopes[0], (up - down) / 2e-6, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    "d, lower, upper",
    [
        (dist.StudentT(3), stats.t(3).logcdf(-1e30), stats.t(3).logsf(1e30)),
        (dist.Cauchy(), -np.log(np.pi * 1e30), -np.log(np.pi * 1e30)),
        (dist.Laplace(), -1e30, -1e30),
        (dist.Logistic(), -1e30, -1e30),
        (dist.Gumbel(), -INF, -1e30),
    ],
)
def test_far_tails(d, lower, upper):
    assert_allclose([d.logcdf(-1e30), d.logsf(1e30)], [lower, upper], rtol=1e-12)


def test_tails_near_zero():
    x = 10.0 ** -np.arange(1, 40)
    for name, make, values, reference in SCALARS:
        if name in ("HalfNormal", "HalfCauchy", "Exponential", "Gamma", "Weibull", "Beta"):
            assert_allclose(make(*values).logcdf(x), np.log(reference.cdf(x)), rtol=1e-11)


def test_batches_of_parameters():
    rng = np.random.default_rng(4)
    mu, x, p = rng.normal(size=(4, 3)), rng.normal(size=(5, 4, 3)), rng.dirichlet([2] * 3, 4)
    covs, k = COV * np.arange(1, 5)[:, None, None], rng.integers(3, size=(5, 4))
    each_cov = dist.MvNormal(mu, covs).logpdf(x)
    one_cov, chosen = dist.MvNormal(mu, COV).logpdf(x), dist.Categorical(p).logpdf(k)
    mixture = dist.Mixture(p, dist.Normal(mu, [1, 2, 3])).logpdf(x[..., 0])
    for i, j in itertools.product(range(5), range(4)):
        assert_allclose(each_cov[i, j], stats.multivariate_normal(mu[j], covs[j]).logpdf(x[i, j]))
        assert_allclose(one_cov[i, j], stats.multivariate_normal(mu[j], COV).logpdf(x[i, j]))
        assert_allclose(chosen[i, j], np.log(p[j, k[i, j]]))
        assert_allclose(mixture[i, j], np.log(p[j] @ stats.norm(mu[j], [1, 2, 3]).pdf(x[i, j, 0])))
    draws = dist.MvNormal(mu, covs).simulate(5000, seed=5)[:, 3].sum(1)
    assert_follows(draws, stats.norm(mu[3].sum(), np.sqrt(covs[3].sum())).cdf)


def test_limits_that_are_infinite_in_some_rows():
    low, high = np.array([-INF, 0, -INF, 1]), np.array([INF, INF, -1, 2])
    d, reference = dist.Truncated(dist.Normal(), low, high), stats.truncnorm(low, high)
    draws = d.simulate(5000, seed=6)
    assert_follows(reference.cdf(draws).ravel(), stats.uniform.cdf)
    assert_allclose(d.logpdf(draws[:9]), reference.logpdf(draws[:9]))
