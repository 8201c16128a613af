"""Prints a hash of the draws of every method, for comparison between CPU targets."""

import hashlib
import json
import sys
import warnings

import numpy as np

import foerster as fo
from foerster import dist
from tests.models import BOOK, RETURNS

RNG = np.random.default_rng(0)
X, HEADS = RNG.integers(1, 999, (5000, 3)) / 100, RNG.integers(2, size=5000)


@fo.model
def regressions(x, heads):
    b = fo.sample("b", dist.MvNormal(np.zeros(3), np.eye(3) + 0.5))
    sigma = fo.sample("sigma", dist.Gamma(2, 1))
    features = np.log(x) - np.log(x).mean(0)
    fo.observe("heads", dist.Bernoulli(logit=features @ b), heads)
    fo.observe("y", dist.Normal(features @ b, sigma), np.sin(x[:, 0]))


@fo.model
def volatility(returns):
    def day(v, r):
        v = fo.sample("v", dist.Normal(v, 0.15))
        fo.observe("r", dist.StudentT(15, 0, np.exp(v)), r)
        return v

    fo.scan(day, fo.sample("v0", dist.Normal(-5, 1)), returns)


@fo.model
def structures(x):
    """A Gaussian process, a hidden chain and a mixture, which have kernels of their own."""
    s = fo.sample("s", dist.LogNormal(0, 0.3), shape=3)
    kernel = np.exp(-((x[:20, :1] - x[:20, 0]) ** 2) / s[0]) + s[1] * np.eye(20)
    fo.observe("smooth", dist.MvNormal(np.zeros(20), kernel), np.sin(x[:20, 0]))
    moves = np.log(fo.sample("moves", dist.Dirichlet(np.ones((3, 3)))))
    readings = dist.Normal(np.array([2, 5, 8]), s).logpdf(x[:60, 1:2])

    def forward(before, reading):
        return fo.math.logsumexp(before[:, None] + moves, axis=0) + reading

    fo.factor("chain", fo.math.logsumexp(fo.scan(forward, readings[0], readings[1:])))
    fo.factor("mixture", fo.math.logsumexp(readings + moves[0], axis=1).sum())


def digests(threads):
    short = fo.NUTS(draws=50, chains=2)
    runs = {name: (model, short) for name, model in BOOK.items()} | {
        "regressions": (regressions(X, HEADS), short),
        "structures": (structures(X), short),
        "metropolis": (BOOK["golf_logistic"], fo.Metropolis(draws=200)),
        "smc": (BOOK["golf_logistic"], fo.SMC()),
        "filter": (volatility(RETURNS[-30:]), fo.ParticleFilter(particles=20_000)),
    }
    found = {}
    for name, (model, method) in runs.items():
        with warnings.catch_warnings(action="ignore", category=fo.InferenceWarning):
            post = fo.infer(model, method, seed=1, threads=threads, progress=False)
        found[name] = post.table
        if name == "regressions":
            found["predictions"] = post.predict(seed=2)["y"]
    return {name: hashlib.sha256(x.tobytes()).hexdigest() for name, x in found.items()}


if __name__ == "__main__":
    print(json.dumps(digests(int(sys.argv[1]))))
