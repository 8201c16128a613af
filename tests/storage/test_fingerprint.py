"""A fingerprint lets rounding pass, and nothing else."""

import numpy as np
import pytest

import foerster as fo
from foerster import dist
from foerster.model.fingerprint import compare, differences, fingerprint

RANDOM = np.random.default_rng(0)


def faults(saved, given, draws=None):
    return differences(fingerprint(saved.trace(), draws), given.trace())


def nudged(x):
    return np.nextafter(x, RANDOM.choice([-np.inf, np.inf], np.shape(x)))


@fo.model
def regression(x, y):
    b = fo.sample("b", dist.Normal(0, 1), shape=x.shape[1])
    fo.observe("y", dist.Normal(x @ b, 1), y)


def test_one_number_among_a_million_is_told_from_rounding():
    x, y = RANDOM.normal(size=(10**6, 2)) * [1e9, 1e-3], RANDOM.normal(size=10**6)
    stored = fingerprint(regression(x, y).trace())
    assert not differences(stored, regression(nudged(x), nudged(y)).trace())
    x[123_456, 1] += 1e-12
    y[654_321] += 1e-9
    assert differences(stored, regression(x, y).trace()) == [
        "argument x holds other data",
        "argument y holds other data, first among rows 653,613 to 654,589",
    ]


def test_a_reader_that_keeps_17_decimals_reads_the_same_data():
    y = RANDOM.uniform(1e-4, 3e-4, 5000)
    cut = np.array([float(f"{x:.25f}"[:18]) for x in y])
    assert (cut != y).mean() > 0.9
    assert not faults(regression(y[:, None], y), regression(cut[:, None], cut))


@pytest.mark.parametrize(
    ("saved", "given"),
    [
        ([1e15, 2, 3], [1e15 + 1, 2, 3]),
        ([0.5, 1e300, 0.25], [0.5001, 1e300, 0.25]),
        ([0.5, 1.5, 2.5], [1.5, 0.5, 2.5]),
        ([0.5, np.nan, 1], [0.5, 0, 1]),
        ([1.5e-200, 2.5e-200], [1.5e-200, 2.6e-200]),
        ([0.5, 1], ["a", "b"]),
        (0.1, 0.1000001),
    ],
)
def test_other_data_are_refused_even_if_no_site_reads_them(saved, given):
    @fo.model
    def unread(x):
        fo.sample("b", dist.Normal(0, 1))

    assert faults(unread(saved), unread(given)) == ["argument x holds other data"]


def test_one_changed_constant_among_many_is_seen():
    def shifted(offsets):
        return fo.model(lambda: {"v": fo.sample("b", dist.Normal(0, 1)) + offsets})()

    offsets = RANDOM.normal(size=10**5)
    assert not faults(shifted(offsets), shifted(nudged(offsets)))
    changed = offsets + 1e-7 * (np.arange(10**5) == 777)
    assert faults(shifted(offsets), shifted(changed)) == ["the formula of 'v' has changed"]


@pytest.mark.parametrize("is_whitened", [False, True])
def test_an_ill_conditioned_factor_may_round_another_way(is_whitened):
    def process(x, other=False, jitter=1e-11):
        @fo.model
        def model(x):
            rate, gaps = fo.sample("rate", dist.Gamma(20, 10)), x[:, None] - x
            kernel = np.exp(-rate * gaps * gaps if other else -(gaps**2) * rate)
            kernel = kernel + jitter * np.eye(len(x))
            if is_whitened:
                return np.linalg.cholesky(kernel) @ fo.sample("z", dist.Normal(0, 1), shape=len(x))
            fo.observe("y", dist.MvNormal(0, kernel), np.sin(9 * np.linspace(0, 1, len(x))))
            return None

        return model(x)

    x = np.linspace(0.1, 1, 40)
    assert not faults(process(x), process(nudged(x), other=True))
    assert not compare(process(x).trace(), process(x, other=True).trace())
    assert faults(process(x), process(x, jitter=2e-11))


def test_a_formula_may_become_more_accurate():
    def model(formula):
        return fo.model(lambda: {"v": formula(fo.sample("x", dist.Normal(0, 1)))})()

    cancelling = model(lambda x: (x + 1e11) - 1e11)
    assert not faults(cancelling, model(lambda x: x + 0 * x))
    assert faults(cancelling, model(lambda x: x + 0.1))
    overflowing, exact = model(lambda x: np.log1p(np.exp(x + 900))), model(lambda x: x + 900)
    assert not faults(overflowing, exact)
