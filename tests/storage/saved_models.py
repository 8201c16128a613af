"""Models whose streams are saved in one spelling (`other=False`) and resumed in another.

It uses only what 0.3.0 has, since that release wrote the files in format_1/ from these.
"""

import datetime
import decimal

import numpy as np
import pandas as pd
from scipy.special import ndtr

import foerster as fo
from foerster import dist

T = np.arange(30)
Y = np.round(8 + np.sin(T / 3) + 0.4 * np.cos(T * T), 3)
DAYS = np.array(["mon", "tue", "wed"] * 10)


def noisy(name, mean, y):
    fo.observe(name, dist.Normal(mean, 0.7), y)


@fo.model
def reverting(y, other=None):
    mu, rho = fo.sample("mu", dist.Normal(8, 1)), fo.sample("rho", dist.Beta(8, 4))

    def step(x, y):
        mean = rho * (x + mu * (1 - rho) / rho) if other() else rho * x + (1 - rho) * mu
        x = fo.sample("x", dist.Normal(mean, 0.4))
        noisy("y", x, y)
        return x

    return {"last": fo.scan(step, 8.0, y)}


@fo.model
def trending(y, other=None):
    """Its states are not latents, and the other spelling swaps them."""
    log_sd = fo.sample("log_sd", dist.Normal(-1, 0.2))
    order = -1 if other() else 1

    def step(state, y):
        level, slope = state[::order]
        z = fo.sample("z", dist.Normal(0, 1), shape=2)
        shock = z[0] / np.exp(-log_sd) if other() else np.exp(log_sd) * z[0]
        level, slope = level + slope + shock, slope + 0.05 * z[1]
        noisy("y", level, y)
        return (level, slope)[::order]

    first = fo.sample("first", dist.Normal(8, 1))
    return {"level": fo.scan(step, (first, 0.0)[::order], y)[::order][0]}


@fo.model
def two_scans(y, before, other=None):
    mu, sd = fo.sample("mu", dist.Normal(8, 1)), fo.sample("sd", dist.Gamma(20, 50))

    def early(u, y):
        mean = (u + mu) / 2 if other() else 0.5 * u + 0.5 * mu
        u = mean + sd * fo.sample("e", dist.Normal(0, 1))
        noisy("before", u, y)
        return u

    end = fo.scan(early, fo.sample("u0", dist.Normal(8, 1)), before)
    pull = fo.sample("pull", dist.Beta(5, 5))

    def late(x, y):
        mean = x + pull * (end - x) if other() else (1 - pull) * x + pull * end
        x = fo.sample("x", dist.Normal(mean, sd))
        noisy("y", x, y)
        return x

    return {"gap": fo.scan(late, end, y) - mu}


@fo.model
def loop_then_scan(y, before, other=None):
    v = fo.sample("v0", dist.Normal(8, 1))
    for t in range(len(before)):
        v = fo.sample(("v", t), dist.Normal(v, 0.4))
        noisy(("before", t), v, before[t])
    variance = fo.sample("variance", dist.Gamma(20, 100))

    def step(x, y):
        sd = np.exp(np.log(variance) / 2) if other() else np.sqrt(variance)
        x = fo.sample("x", dist.Normal(x - 0.1 * (x - v) if other() else 0.9 * x + 0.1 * v, sd))
        noisy("y", x, y)
        return x

    fo.scan(step, v, y)


@fo.model
def vector(y, other=None):
    sd, rho = fo.sample("sd", dist.Gamma(20, 60), shape=2), fo.sample("rho", dist.Uniform(0, 0.5))
    cov = sd[:, None] * sd * (np.eye(2) + rho * (1 - np.eye(2)))

    def step(x, y):
        shocks = (
            dist.MvNormal(x, chol=np.linalg.cholesky(cov)) if other() else dist.MvNormal(x, cov)
        )
        x = fo.sample("x", shocks)
        noisy("y", x[0] + x[1] if other() else x.sum(), y)
        return x

    fo.scan(step, np.array([6.0, 2.0]), y)


@fo.model
def second_order(y, other=None):
    """One state is a lag of another, and one never changes."""
    a = fo.sample("a", dist.Normal(0.5, 0.1))

    def step(state, y):
        x, earlier, mu = state
        mean = a * x + 0.2 * earlier + (0.8 - a) * mu
        mean = mu + a * (x - mu) + 0.2 * (earlier - mu) if other() else mean
        new = fo.sample("x", dist.Normal(mean, 0.4))
        noisy("y", new, y)
        return new, x, mu

    fo.scan(step, (8.0, 8.0, fo.sample("mu", dist.Normal(8, 1))), y)


@fo.model
def lagged(y, day, other=None):
    """Its rows read earlier rows of a number and of a label."""
    effects = fo.sample("effects", dist.Normal(0, 0.1), shape=(groups := fo.groups(day)))
    columns = {"y": y[2:], "lag": y[:-2], "code": groups[2:], "tue": (day == "tue")[1:-1]}

    def step(x, row):
        x = fo.sample("x", dist.Normal(x, 0.3))
        noisy("y", x + 0.5 * row["lag"] + effects[row["code"]] + 0.3 * row["tue"], row["y"])
        return x

    fo.scan(step, 4.0, dict(list(columns.items())[:: -1 if other() else 1]))


@fo.model
def inexact(x, hit, count):
    """Densities that 0.3.0 got wrong in their last digits, or gave as -inf."""
    b = fo.sample("b", dist.Normal(1, 0.001))
    fo.observe("hit", dist.Bernoulli(ndtr(b * x)), hit)
    fo.observe("count", dist.Poisson(1e12 + 1e6 * b), count)
    return {"digits": b * np.log10(count) + x[0] // 0.5}


@fo.model
def walk(y):
    def step(x, y):
        noisy("y", x := fo.sample("x", dist.Normal(x, 0.3)), y)
        return x

    fo.scan(step, 8.0, y)


X = np.array([0.3, 2.5, 7])
ROUNDED = {
    "complement": lambda b: (dist.Bernoulli(1 - ndtr(b * X)), [0, 1, 1]),
    "large_shape": lambda b: (dist.Gamma(1e12, 1e12 + 1e6 * b), 1.0),
}


def rounded(name, factor=1):
    @fo.model
    def model():
        fo.observe("y", *ROUNDED[name](factor * fo.sample("b", dist.Normal(1, 0.001), init=1)))

    return model()


@fo.model
def between_loops(y):
    """Long plain loops lie before its scan and after it, and the scan reads only exp(log_sd)."""
    log_sd, v = fo.sample("log_sd", dist.Normal(-1, 0.1)), 8.0
    for t in range(20):
        v = 0.9 * v + 0.8 + 0.3 * fo.sample(("z", t), dist.Normal(0, 1))
        fo.observe(("before", t), dist.Normal(v, 3), Y[t])

    def step(x, y):
        noisy("y", x := fo.sample("x", dist.Normal(x, np.exp(log_sd))), y)
        return x

    v = fo.scan(step, v, y)
    for t in range(13):
        noisy(("after", t), v := fo.sample(("v", t), dist.Normal(v, 0.3)), Y[t])


def inexact_data():
    return inexact([0.7, 7.5, 20, -50, 50], [1, 0, 0, 1, 0], [1e12 + 5e5])


SERIES = [reverting, trending, two_scans, loop_then_scan, vector, second_order, lagged]
# For each stream of format 1: its model, the rows pushed, and whether it began from a fit.
STREAMS = {model.__name__: (model, 6, False) for model in SERIES} | {
    "reverting_from_fit": (reverting, 0, True),
    "trending_from_fit": (trending, 0, True),
    "two_scans_from_fit": (two_scans, 3, True),
}
_DATES = pd.date_range("2020", periods=2)
LABELS = {
    "text": ["é/1", "</script>"],
    "number": [0.1, 2.0],
    "truth": [True, False],
    "bytes": [b"a", b"b"],
    "decimal": [decimal.Decimal("0.1"), decimal.Decimal(2)],
    "date": [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)],
    "datetime": _DATES.to_numpy(),
    "zoned": list(_DATES.tz_localize("UTC")),
    "period": list(_DATES.to_period("D")),
    "interval": [pd.Interval(0, 1), pd.Interval(1, 2)],
}


@fo.model
def labelled(y, labels):
    mean = 8.0
    for kind, column in labels.items():
        groups = fo.groups(column)
        mean = mean + fo.sample(kind, dist.Normal(0, 0.3), shape=2)[groups]
    noisy("y", mean, y)


def labelled_rows(start, stop):
    labels = {kind: [pair[t % 2] for t in range(start, stop)] for kind, pair in LABELS.items()}
    return {"y": Y[start:stop], "labels": labels}


def rows(model, start, stop):
    """The arguments that a stream takes, for these rows."""
    return {"y": Y[start:stop]} | ({"day": DAYS[start:stop]} if model is lagged else {})


def bound(model, stop=6, other=False):
    """The spelling is a function, since a fingerprint would count a flag as data."""
    before = {"before": Y[-4:]} if model in (two_scans, loop_then_scan) else {}
    return model(**rows(model, 0, stop), **before, other=lambda: other)
