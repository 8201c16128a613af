"""The rewrites of a sampler's sum against the same sum without them, and against NumPy."""

import pickle
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import foerster as fo
from foerster import dist
from foerster.engine import graph
from foerster.engine.array.context import tracing
from foerster.engine.array.traced import Array, data
from foerster.engine.compile.tape import lower, total
from foerster.engine.graph.gradient import gradient
from foerster.engine.native.memory import LARGE
from foerster.engine.numeric.repeats import number_rows
from foerster.engine.vm.instructions import Op
from foerster.math import logsumexp, solve_triangular
from foerster.model.joint import Joint

RNG = np.random.default_rng(0)
N = 100
X, Y, TABLE = RNG.normal(size=(N, 5)), RNG.normal(size=N), RNG.normal(size=(N, 3))
GROUP, CLASS = RNG.integers(7, size=N), RNG.integers(3, size=N)
THETAS = RNG.normal(size=(3, 3 * N))


def tape_of(formula, condensed):
    theta = graph.placeholder(THETAS.shape[1:])
    with tracing():
        varying, known = total([formula(Array(theta)).node], condensed)
    return lower(theta, graph.pack([*gradient(varying, [theta]), varying + known]))


def checked(formula):
    tape = tape_of(formula, True)
    found = tape.map(THETAS)
    expected = [np.sum(formula(theta)) for theta in THETAS]
    np.testing.assert_allclose(found[:, -1], expected, rtol=1e-10, atol=1e-10)
    np.testing.assert_allclose(found, tape_of(formula, False).map(THETAS), rtol=1e-9, atol=1e-9)
    return tape


# Each takes θ to an array of N rows and 3 columns, or one such array to another, or to anything.
SOURCES = [
    lambda t: X @ t[:15].reshape(5, 3),
    lambda t: Y[:, None] - t[:3],
    lambda t: t[:21].reshape(7, 3)[GROUP] * TABLE,
    lambda t: t[:N, None] * t[N : N + 3],
    lambda t: t.reshape(N, 3),
    lambda t: X[:, :0] @ t[:0].reshape(0, 3) + t[:3],
    lambda t: np.concatenate([np.zeros((N, 1)), X @ t[:10].reshape(5, 2)], axis=1),
]
STEPS = [
    lambda x, t: np.tanh(x),
    lambda x, t: x * t[3:6] + TABLE,
    lambda x, t: x @ t[:9].reshape(3, 3),
    lambda x, t: x[::-1],
    lambda x, t: x[:, [2, 0, 0]],
    lambda x, t: x - x.mean(0),
    lambda x, t: x - logsumexp(x, 1, keepdims=True),
    lambda x, t: x - x.max(1, keepdims=True) + x.sum(1)[:, None],
    lambda x, t: np.cumsum(x, 0) / N,
    lambda x, t: np.where(TABLE > 0, x, t[0]),
    lambda x, t: x.T.reshape(N, 3),
    lambda x, t: solve_triangular(np.eye(3) + t[:9].reshape(3, 3) ** 2, x.T, lower=True).T,
    lambda x, t: np.sin(x.T).T,
    lambda x, t: x @ TABLE[:3] + (x @ TABLE[3])[:, None],
]
ENDS = [
    lambda x, t: x**2,
    lambda x, t: x[np.arange(N), CLASS],
    lambda x, t: np.sin(x @ t[:3]),
    lambda x, t: np.sin((x.T**2).sum(0)),
    lambda x, t: x[1:] * x[:-1],
    lambda x, t: x[5] * x[:, 1].sum() * x.max(0),
    lambda x, t: np.sin(x[:, :, None] * x[:, None, :2]).sum((1, 2)),
]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.sampled_from(SOURCES), st.lists(st.sampled_from(STEPS), max_size=3), st.sampled_from(ENDS)
)
def test_a_tall_array_by_columns_has_the_same_sum_and_gradient(source, steps, end):
    checked(lambda t: end(reduce(lambda x, step: step(x, t), steps, source(t)), t))


def test_a_softmax_regression_moves_no_rows():
    tape = checked(lambda t: dist.Categorical(logit=SOURCES[-1](t)).logpdf(CLASS))
    moves = np.isin(tape.code[:, 0], [Op.take, Op.scatter, Op.broadcast, Op.sum])
    assert tape.code[moves, 5].max() < N
    assert N not in tape.code[tape.code[:, 0] == Op.copy, 5]


def test_a_multivariate_normal_costs_nothing_a_row():
    @fo.model
    def model(y):
        mu, factor = fo.sample("mu", dist.Flat(), shape=3), fo.sample("L", dist.LKJCholesky(3))
        fo.observe("y", dist.MvNormal(mu, chol=factor), y)

    assert Joint(model(TABLE).trace()).density_tape(True).code[:, 5].max() < N


@pytest.mark.parametrize("count", [2, 3, 4, 7])
def test_a_chain_of_logaddexp_takes_one_logarithm_even_with_impossible_terms(count):
    def mixture(t):
        terms = [np.where(k == CLASS, -np.inf, t[k] * 300 * X[:, k % 5]) for k in range(count)]
        return reduce(np.logaddexp, terms)

    assert Op.add_logs not in checked(mixture).code[:, 0]


def test_a_running_logaddexp_is_not_written_out_again_for_each_step():
    def running(t):
        totals = [t[0]]
        for k in range(1, 60):
            totals.append(np.logaddexp(totals[-1], t[k]))
        return np.stack(totals)

    assert len(checked(running).code) < 60 * 20


LOGS = {
    "log": (np.log, [1e-300, 1e-9, 1e9, 1e300, 0, np.inf, -1, np.nan]),
    "log1p": (np.log1p, [-0.999, -1e-30, 1e9, 1e300, -1, np.inf, -2, np.nan]),
    "softplus": (fo.math.softplus, [-800, 800, -np.inf, np.inf, np.nan]),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", LOGS)
@pytest.mark.parametrize("n", [17, 256, 1001])
def test_a_sum_of_logs_is_accurate_for_any_terms(name, n):
    (function, extremes), x = LOGS[name], graph.placeholder((n,))
    with tracing():
        tape = lower(x, function(Array(x)).sum().node)
    assert Op[f"total_{name}"] in tape.code[:, 0]
    rows = np.random.default_rng(n).random((2 * len(extremes) + 2, n)) + 1
    rows[0] *= 1e-30
    rows[1] *= 4e8
    for row, extreme in enumerate(extremes, 1):
        rows[2 * row], rows[2 * row + 1, -1] = extreme, extreme
    np.testing.assert_allclose(tape.map(rows)[:, 0], function(rows).sum(1), rtol=1e-13)


SPELLINGS = {
    "columns": lambda w, a, b: logsumexp(w[:, None] + a, axis=0) + b,
    "rows": lambda w, a, b: b + logsumexp(a.T + w, axis=1),
    "reading first": lambda w, a, b: logsumexp((w + b)[:, None] + a, axis=0) - 1.0,
    "moving": lambda w, a, b: logsumexp(w[:, None] + a * np.tanh(b[0]), axis=0) + b,
}
NOT_CHAINS = {
    "damped": lambda w, a, b: logsumexp(0.9 * w[:, None] + a, axis=0) + b,
    "own state": lambda w, a, b: logsumexp(w + a, axis=0) + b,
    "negated": lambda w, a, b: b - logsumexp(w[:, None] + a, axis=0),
    "twice": lambda w, a, b: logsumexp(w[:, None] + a, axis=0) + np.tanh(w),
}


def hidden_chain(step, k, steps, spread, closed):
    readings = np.random.default_rng(k).normal(size=(steps, k)) * spread

    @fo.model
    def model():
        t = fo.sample("t", dist.Flat(), shape=(k + 2, k))
        a = np.where(np.tri(k, k=-1), -np.inf, t[2:]) if closed else t[2:]
        states = fo.scan(lambda w, b: step(w, a, b), t[0], readings * t[1], keep=True)
        fo.factor("y", logsumexp(states[-1]) + 0.1 * logsumexp(states[steps // 2]))

    return Joint(model().trace())


@pytest.mark.parametrize("name", SPELLINGS | NOT_CHAINS)
@pytest.mark.parametrize(
    ("k", "steps", "spread", "closed"),
    [(2, 1, 1, 0), (3, 400, 1, 0), (4, 50, 2000, 0), (5, 50, 300, 1), (8, 9, 1, 1), (11, 30, 1, 0)],
)
def test_the_forward_algorithm_is_recognised_and_loses_nothing(name, k, steps, spread, closed):
    joint = hidden_chain(
        (SPELLINGS | NOT_CHAINS)[name], k, steps, spread, closed and name != "moving"
    )
    plain, _ = total(joint.likelihood, condensed=False)
    thetas = np.random.default_rng(1).normal(size=(3, joint.dimension))
    expected = lower(joint.theta, graph.pack([*gradient(plain, [joint.theta]), plain])).map(thetas)
    tape = joint.density_tape(True)
    assert (Op.log_recurrence in tape.code[:, 0]) == (name in SPELLINGS)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(tape.map(thetas), expected, rtol=1e-8, atol=1e-9 * spread)


def test_a_large_matrix_is_read_in_place_and_survives_pickling():
    x = np.random.default_rng(2).normal(size=(LARGE // 3 + 5, 4))
    bound = data("x", x)

    def formula(t):
        return np.sin((bound if isinstance(t, Array) else x) @ t[:4])

    tape = checked(formula)
    copies, lender = tape.constants
    assert copies.size < x.size / 10
    assert np.shares_memory(lender, bound.node.attr.held)
    assert np.array_equal(pickle.loads(pickle.dumps(tape)).map(THETAS), tape.map(THETAS))


def test_rows_are_numbered_as_numpy_finds_them():
    table = np.random.default_rng(3).integers(6, size=(5000, 3)) * [1.0, 0.1, 2.0**70]
    first, sets = number_rows(list(table.T), 216)
    assert np.array_equal(table[first][sets], table)
    assert sorted(first) == sorted(np.unique(table, axis=0, return_index=True)[1])
    assert number_rows(list(table.T), 215) is None


@pytest.mark.parametrize("n", [1, 2, 7, 8, 9, 17, 30])
def test_tiled_linear_algebra_agrees_with_numpy_and_with_differences(n):
    base, right = RNG.normal(size=(2, n, n + 3))

    def formula(t):
        a = base + np.sin(t[0] * right + t[1])
        factor = np.linalg.cholesky(a @ a.T + np.eye(n))
        solved = solve_triangular(factor, right * t[2], lower=True)
        return np.sin(solved).sum() + np.sin(factor).sum() + (solved[:, 0] @ solved).sum()

    slopes = checked(formula).map(THETAS)[0, :3]
    steps = 1e-6 * np.eye(3, THETAS.shape[1])
    differences = [(formula(THETAS[0] + h) - formula(THETAS[0] - h)) / 2e-6 for h in steps]
    np.testing.assert_allclose(slopes, differences, rtol=1e-5)


LOOPS = {
    "smoothing": lambda s, y, t: np.stack([s[0] + s[1] + t[0] * (y - s[0]), s[1] / 2 + t[1] * y]),
    "matrix": lambda s, y, t: t[2:6].reshape(2, 2) @ s / 3 - y * t[:2],
    "moving": lambda s, y, t: s[::-1] * np.tanh(y * t[0]) + s.sum() / (3 + t[1] ** 2) + 1,
    "product": lambda s, y, t: np.stack([np.tanh(t[0]) * s[0] * s[1] / 9, s[0] / 2 + y]),
    "ratio": lambda s, y, t: np.stack([y / (s[1] + 30 + t[0]), s[0]]),
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("steps", [1, 2, 60])
@pytest.mark.parametrize("as_tuple", [False, True])
def test_states_that_feed_each_other_linearly_need_no_loop(name, steps, as_tuple):
    @fo.model
    def model():
        t = fo.sample("t", dist.Flat(), shape=8)

        def step(s, y):
            return tuple(LOOPS[name](np.stack(s), y, t)) if as_tuple else LOOPS[name](s, y, t)

        states = fo.scan(step, tuple(t[6:]) if as_tuple else t[6:], Y[:steps], keep=True)
        fo.factor("y", np.sin(np.stack(states, axis=-1) if as_tuple else states)[:, 0].sum())

    joint, thetas = Joint(model().trace()), THETAS[:, :8] / 3
    plain, _ = total(joint.likelihood, condensed=False)
    expected = lower(joint.theta, graph.pack([*gradient(plain, [joint.theta]), plain])).map(thetas)
    tape = joint.density_tape(True)
    assert (Op.repeat_loop in tape.code[:, 0]) == (name in ("product", "ratio"))
    np.testing.assert_allclose(tape.map(thetas), expected, rtol=1e-8, atol=1e-10)
