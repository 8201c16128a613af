"""Series with exact answers, for the tests of filters, streams and forecasts."""

import numpy as np
import pandas as pd

import foerster as fo
from foerster import dist, exact
from tests.models import ROOT

NILE = pd.read_csv(ROOT / "data/nile.csv").volume.to_numpy(float)


def kalman(flow):
    return exact.local_level(flow, start=(1000, np.hypot(500, 38)), step=38, noise=123)


def last(level):
    return level.mean[-1], level.sd[-1]


@fo.model
def nile(flow, guided=False):
    def year(level, y):
        gain = 38**2 / (38**2 + 123**2)
        best = dist.Normal(level + gain * (y - level), 123 * gain**0.5) if guided else None
        level = fo.sample("level", dist.Normal(level, 38), proposal=best)
        fo.observe("flow", dist.Normal(level, 123), y)
        return level

    fo.scan(year, fo.sample("first", dist.Normal(1000, 500)), flow)


@fo.model
def nile_by_variances(flow):
    """`nile` again, with latents so tight that its exact answer holds."""
    first = fo.sample("first", dist.Normal(1000, 500))
    variances = np.array([38.0, 123.0]) ** 2
    step, noise = fo.sample("variances", dist.Normal(variances, 1e-6))

    def year(level, y):
        level = fo.sample("level", dist.Normal(level, np.sqrt(step)))
        fo.observe("flow", dist.Normal(level, np.sqrt(noise)), y)
        return level

    fo.scan(year, first, flow)


@fo.model
def volatility(returns, step, nu):
    def day(v, r):
        v = fo.sample("v", dist.Normal(v, step))
        fo.observe("r", dist.StudentT(nu, 0, np.exp(v)), r)
        return v

    v0 = fo.sample("v0", dist.Normal(0, 100), proposal=dist.Normal(np.log(abs(returns[0])), 1.5))
    fo.observe("r0", dist.StudentT(nu, 0, np.exp(v0)), returns[0])
    return {"last": np.exp(fo.scan(day, v0, returns[1:]))}


@fo.model
def unknown_volatility(returns):
    step = fo.sample("step", dist.Exponential(10))
    nu = fo.sample("nu", dist.Exponential(0.1))

    def day(v, r):
        v = v + step * fo.sample("z", dist.Normal(0, 1))
        fo.observe("r", dist.StudentT(nu, 0, np.exp(v)), r)
        return v

    v0 = fo.sample("v0", dist.Normal(0, 100), proposal=dist.Normal(-5, 1.5))
    fo.observe("r0", dist.StudentT(nu, 0, np.exp(v0)), returns[0])
    return {"last_volatility": np.exp(fo.scan(day, v0, returns[1:]))}


def assert_same(first, second):
    np.testing.assert_array_equal(first.table, second.table)
    assert first.names == second.names
    assert first.log_evidence == second.log_evidence
    assert first.log_evidence_se == second.log_evidence_se
    pd.testing.assert_frame_equal(first.history, second.history, check_exact=True)
