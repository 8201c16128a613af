"""Plain Python loops give the right answers, in work that grows with their length alone."""

import gc
import tracemalloc

import numpy as np
import pytest

import foerster as fo
from foerster import dist
from foerster.engine.array.context import tracing
from foerster.engine.array.traced import data
from foerster.engine.compile.tape import value
from foerster.model.joint import Joint
from tests.engine.checker import check

PICKS = {
    "element": lambda v, at: np.ravel(v)[at],
    "row": lambda v, at: v[at].sum(),
    "cell": lambda v, at: v[at, at % 3],
    "column": lambda v, at: v.T[:, at].sum(),
}


def index_of(length):
    return np.random.default_rng(0).integers(length, size=length)


@pytest.mark.parametrize("name", PICKS)
def test_picks_by_an_index_in_the_data(name):
    def picks(v, index):
        v = np.exp(v)
        return np.stack([*(PICKS[name](v, at) for at in index), v[0, 0]])

    index, v = index_of(12), np.random.default_rng(1).normal(size=(12, 3))
    check(lambda v: picks(v, data("index", index)), v, reference=lambda v: picks(v, index))


def test_elements_that_no_pick_reads_leave_the_gradient_finite():
    def roots(v, index):
        v = np.sqrt(v)
        return v[index[0]] + v[index[1]]

    index = np.array([1, 1])
    with np.errstate(invalid="ignore"):
        v = [-1, 2, -3, -4, -5]
        check(lambda v: roots(v, data("i", index)), v, reference=lambda v: roots(v, index))


@pytest.mark.parametrize("name", ["row", "cell"])
def test_the_tape_of_a_loop_over_an_index_grows_linearly(name):
    @fo.model
    def looped(index):
        v = fo.sample("v", dist.Normal(0, 1), shape=(len(index), 3))
        for t, at in enumerate(index):
            fo.observe(("y", t), dist.Normal(PICKS[name](v, at), 1), 0.5)

    short, long = (Joint(looped(index_of(n)).trace()).density_tape(True).cost for n in (50, 500))
    assert long < 11 * short


def smoothed(y):
    out = y * 0
    for t in range(1, len(y)):
        out[t] = 0.5 * out[t - 1] + y[t]
    return out


def test_assignments_to_data_act_as_in_numpy():
    def edit(y):
        out = smoothed(y)
        early, whole = out[3], out * 1
        out[3] = -1.0
        out[5:7] = out[-1]
        return np.concatenate([np.stack([early, out[3]]), whole, out, y])

    y = np.arange(10)
    with tracing():
        found = edit(data("y", y))
    np.testing.assert_array_equal(value(found.node), edit(y.astype(float)))


def test_a_loop_of_assignments_keeps_no_copy_per_step():
    y = data("y", np.ones(3000))
    tracemalloc.start()
    with tracing():
        smoothed(y)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 0.2 * 3000 * (8 * 3000)


def test_the_garbage_collector_runs_again_after_a_model_fails():
    @fo.model
    def broken():
        raise RuntimeError

    with pytest.raises(RuntimeError):
        fo.infer(broken())
    assert gc.isenabled()
