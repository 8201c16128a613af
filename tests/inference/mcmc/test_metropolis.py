import numpy as np
import pytest
from scipy.stats import gamma

import foerster as fo
from foerster import dist
from tests.models import BOOK, moments


@pytest.mark.parametrize("name", ["golf_logistic", "golf_geometric", "radon"])
def test_book_models_pass_with_default_settings(name):
    fo.check(fo.infer(BOOK[name], fo.Metropolis(), seed=0), moments(name))


@fo.model
def normal(mean=0.0, sd=1.0, init=None):
    fo.sample("x", dist.Normal(mean, sd), init=init)


def test_a_given_step_size_is_the_step_size():
    post = fo.infer(normal(), fo.Metropolis(draws=50_000, step_size=3.0), seed=0)
    accepted = post.stats["acceptance_rate"]
    rate = 2 / np.pi * np.arctan(2 / 3.0)  # exact, for a normal target
    fo.check(post, {"x": (0, 1), "rate": (rate, np.sqrt(rate * (1 - rate)))}, {"rate": accepted})


def test_warm_up_learns_scales_that_differ_widely():
    mean, sd = np.array([300.0, -1.0, 0.0]), np.array([1e2, 1e-3, 1.0])
    fo.check(fo.infer(normal(mean, sd), fo.Metropolis(), seed=0), {"x": (mean, sd)})


def test_a_chain_that_never_moved_fails_the_verdict():
    with pytest.warns(fo.InferenceWarning, match="never moved in x"):
        post = fo.infer(normal(0, 1e-9, init=0.0), fo.Metropolis(draws=200, step_size=1e3), seed=0)
    assert post.summary()[["r_hat", "ess_bulk"]].isna().all(axis=None)


def test_the_screen_saves_runs_of_the_model():
    calls = []

    def log_density(x):
        calls.append(x)
        return -0.5 * (x * x).sum()

    block = fo.Block({"x": 2}, log_density=log_density)
    post = fo.infer(block, fo.Metropolis(draws=10_000, warmup=20_000, chains=1), seed=0)
    calls.clear()
    fo.check(post.extend(10_000), {"x": (np.zeros(2), np.ones(2))})
    assert len(calls) < 6000


@pytest.mark.parametrize("centre", [0.0, 1.5])
def test_a_screen_that_fits_badly_leaves_the_chain_exact(centre):
    @fo.model
    def skewed():
        x = fo.sample("x", dist.Gamma(1.5, 1.0))
        return {"far": x > 6, "near": x < 0.05}

    post = fo.infer(skewed(), fo.Metropolis(draws=2000), seed=0)
    for state in post.states:
        state["centre"] = np.array([centre])
    shares = {"far": gamma.sf(6, 1.5), "near": gamma.cdf(0.05, 1.5)}
    exact = {name: (p, np.sqrt(p * (1 - p))) for name, p in shares.items()}
    fo.check(post.extend(200_000), {"x": (1.5, np.sqrt(1.5)), **exact})


def test_no_screen_is_used_where_it_would_cost_many_moves():
    @fo.model
    def box():
        fo.factor("box", np.where(abs(fo.sample("x", dist.Flat(), init=0.0)) < 1, 0.0, -np.inf))

    post = fo.infer(box(), fo.Metropolis(warmup=50_000), seed=0)
    assert not any("centre" in state for state in post.states)
