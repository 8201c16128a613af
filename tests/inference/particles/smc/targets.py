"""Models whose evidence and moments have closed forms."""

import numpy as np
from scipy import special, stats

import foerster as fo
from foerster import dist


@fo.model
def rate(counts, shape=0.5, prior_rate=0.1):
    lam = fo.sample("lam", dist.Gamma(shape, prior_rate))
    fo.observe("counts", dist.Poisson(lam), counts)


def rate_answer(counts, shape=0.5, prior_rate=0.1):
    a, b = shape + np.sum(counts), prior_rate + len(counts)
    evidence = shape * np.log(prior_rate) - special.gammaln(shape) + special.gammaln(a)
    evidence -= a * np.log(b) + special.gammaln(np.add(counts, 1)).sum()
    return {"lam": (a / b, np.sqrt(a) / b), "log_evidence": evidence}


@fo.model
def regression(x, y, noise=1.0, prior_sd=3.0):
    w = fo.sample("w", dist.Normal(0, prior_sd), shape=x.shape[1])
    fo.observe("y", dist.Normal(x @ w, noise), y)


def regression_data(rows, dimension):
    rng = np.random.default_rng(dimension)
    x = rng.normal(size=(rows, dimension)) + 2 * rng.normal(size=(rows, 1))
    return x.round(3), (x @ rng.normal(size=dimension) + rng.normal(size=rows)).round(3)


def regression_answer(x, y, noise=1.0, prior_sd=3.0):
    covariance = np.linalg.inv(x.T @ x / noise**2 + np.eye(x.shape[1]) / prior_sd**2)
    mean = covariance @ x.T @ y / noise**2
    evidence = (
        stats.norm(x @ mean, noise).logpdf(y).sum() + stats.norm(0, prior_sd).logpdf(mean).sum()
    )
    evidence += np.linalg.slogdet(2 * np.pi * covariance)[1] / 2
    return {"w": (mean, np.sqrt(covariance.diagonal())), "log_evidence": evidence}


@fo.model
def two_modes(light_sd=0.5, heavy_sd=0.5):
    """The posterior is 0.1 Normal(-4, light_sd) + 0.9 Normal(4, heavy_sd). The evidence is 1."""
    prior = dist.Normal(0, 10)
    x = fo.sample("x", prior, shape=4)
    light = np.log(0.1) + dist.Normal(-4, light_sd).logpdf(x).sum()
    heavy = np.log(0.9) + dist.Normal(4, heavy_sd).logpdf(x).sum()
    fo.factor("modes", np.logaddexp(light, heavy) - prior.logpdf(x).sum())


@fo.model
def cauchy():
    x = fo.sample("x", dist.Cauchy(0, 1))
    fo.observe("y", dist.Normal(x, 0.5), 2.0)


@fo.model
def ceiling(y):
    """The likelihood is zero wherever `top` is under the largest of y."""
    top = fo.sample("top", dist.Uniform(0, 10))
    fo.observe("y", dist.Uniform(0, top), y)


def ceiling_answer(y):
    def moment(k):
        power = k + 1 - len(y)
        return (10.0**power - max(y) ** power) / power / 10

    mean = moment(1) / moment(0)
    sd = np.sqrt(moment(2) / moment(0) - mean**2)
    return {"top": (mean, sd), "log_evidence": np.log(moment(0))}


@fo.model
def thinned(seen):
    n = fo.sample("n", dist.Poisson(20))
    fo.observe("seen", dist.Binomial(n, 0.25), seen)


def thinned_answer(seen):
    return {"n": (seen + 15, np.sqrt(15)), "log_evidence": stats.poisson(5).logpmf(seen)}
