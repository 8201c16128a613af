"""Axes of length 1 are like any others, under every method."""

import itertools

import numpy as np
import pytest
from scipy import stats

import foerster as fo
from foerster import dist

MEANS = [
    "X @ (tau * z)[:, 0]", "(X @ (tau * z)).sum(1)", "(X * (tau * z).T).sum(-1)",
    "(X @ (z * tau + tau)).ravel()", "np.einsum('ij,jk->i', X, z / tau)", "(z.T * tau) @ X.T",
    "(X @ (tau[:, None] * z)).T[0]", "np.cumsum(X * z[:, 0], 1)[:, -1] * tau.mean()",
    "(z * tau)[np.arange(len(X)) % len(z), 0]", "np.tanh(X[:, :, None] * z).max((1, 2)) * tau[0]",
    "X @ np.linalg.solve(np.eye(len(z)) + z @ z.T, tau * z[:, 0])",
    "np.log(np.exp(X + (tau * z).T).sum(1, keepdims=True))[:, 0]",
]  # fmt: skip


@pytest.mark.filterwarnings("ignore::foerster.InferenceWarning")
@pytest.mark.parametrize("mean", MEANS)
def test_size_one(mean):
    def mean_of(X, tau, z):
        return np.ravel(eval(mean))

    @fo.model
    def model(X, y, count):
        tau = fo.sample("tau", dist.LogNormal(0, 0.2), shape=count)
        z = fo.sample("z", dist.Normal(0, 0.2), shape=(X.shape[1], 1))
        fo.observe("y", dist.Normal(mean_of(X, tau, z), 5), y)

    for rows, width in itertools.product((1, 20, 60), (1, 2)):
        X, y = np.cos(np.arange(rows * width)).reshape(rows, width), np.sin(np.arange(rows))
        for method in (fo.Metropolis(5, 20, 1), fo.SMC(particles=50), fo.ParticleFilter(50)):
            assert np.isfinite(fo.infer(model(X, y, 1), method, seed=1).table).all()
        post = fo.infer(model(X, y, 1), fo.NUTS(5, 20, 1), seed=1)
        tau, z = post["tau"][0], post["z"][0]
        terms = stats.norm.logpdf(y, [mean_of(X, *draw) for draw in zip(tau, z)], 5)
        np.testing.assert_allclose(post.log_likelihood()["y"][0], terms)
        prior = -12.5 * (np.log(tau[:, 0]) ** 2 + (z**2).sum((1, 2)))
        assert np.ptp(post.stats["lp"][0] - prior - terms.sum(1)) < 1e-9
        assert post.predict(seed=1)["y"].shape == (1, 5, rows)
