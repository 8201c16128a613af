"""Random small programs, writes included, run as a model and as plain NumPy."""

import copy
import random

import numpy as np
import pandas as pd
import pytest
from scipy import special

import foerster as fo
from foerster import dist
from foerster.engine.array.views import TracingError
from tests.engine.checker import check


def bump(target, amount):
    target += amount


# In each line, a and b are arrays made so far. A line makes a new one, or writes to a.
MAKING = [
    "a + b", "a * 2", "a / 4 - 1", "a.copy()", "copy.copy(a)", "+a", "a.flatten()", "np.array(a)",
    "a // 0.3", "a % 0.7", "np.round(a, 1)", "np.where(a > b, a, b)", "a.sum(0, keepdims=True)",
    "np.cumsum(a, -1)", "a[[0, -1]]", "np.concatenate([a, a])", "np.take(a, [0], 0)", "a[None]",
    "a", "a.T", "a[1:]", "a[::2]", "a[::-1]", "a[0]", "a[..., 1]", "a[..., :2]", "a[...]",
    "a.ravel()", "a.reshape(-1, 1)", "a.reshape(2, -1)", "np.flip(a)", "np.squeeze(a)",
    "np.swapaxes(a, 0, -1)", "np.split(a, [1])[1]", "np.atleast_2d(a)", "np.diagonal(a)",
    "np.diag(a)", "np.rot90(a)", "a.view()", "np.asarray(a)", "np.einsum('ij->ji', a)",
    "np.broadcast_to(a, (2, *a.shape))", "np.real(a)", "a.astype(float)", "np.diff(a)",
    "((a > 0) + (a < 1)) * 1.0", "((a > 0) * (a < 1) + (a > 1)) * 1.0", "np.clip(a, -1, None)",
]  # fmt: skip
WRITING = [
    "a += 1", "a -= a.mean()", "a *= b", "a /= 2", "a **= 2", "bump(a, b)", "bump(a[0], 3)",
    "a[0] = 5", "a[-1] += b", "a[1:] += a[:-1]", "a[...] = b", "a[0][0] = 7", "a[:, 0] -= 2",
    "a[[0, 0]] += 1", "a[a > 0] = 0.5", "a[0], a[-1] = a[-1], a[0]", "a.T[0] = b",
    "for c in a.T: c -= c.mean()", "for r in [a, b]: r *= 3", "np.fill_diagonal(a, 0)",
    "np.add.at(a, [0, 0], 1)", "np.putmask(a, a < 0, 2)", "np.copyto(a, b)", "a.sort()",
    "a.fill(4)", "np.put(a, [0], 9)", "np.place(a, a > 0, [1])", "np.multiply(a, 2, out=a)",
    "np.add(a, 1, out=a, where=a > 0)", "np.clip(a, 0, 1, out=a)", "np.cumsum(a, 0, out=a)",
    "np.nan_to_num(a, copy=False)", "np.negative(b, a)", "np.add.accumulate(a, out=a)",
]  # fmt: skip
SHAPES = {"x": (20, 3), "w": (3, 3), "y": (20,)}
NAMES = {"np": np, "bump": bump, "copy": copy}


def execute(program, arrays):
    for line, first, second in program:
        names = NAMES | {"a": arrays[first], "b": arrays[second]}
        if line in MAKING:
            arrays.append(eval(line, names))
        else:
            exec(line, names)
    return arrays


def inputs(seed):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape) for shape in (*SHAPES.values(), (3,))]


def random_program(seed):
    """Eight lines that NumPy accepts."""
    choose, program = random.Random(seed), []
    while len(program) < 8:
        count = 4 + sum(line in MAKING for line, _, _ in program)
        line = choose.choice(WRITING if choose.random() < 0.4 else MAKING)
        step = line, max(choose.randrange(count), choose.randrange(count)), choose.randrange(count)
        try:
            with np.errstate(all="raise"):
                found = execute([*program, step], inputs(seed))
        except (ValueError, IndexError, TypeError, FloatingPointError):
            continue
        if all(np.ndim(x) and x.size for x in found):
            program.append(step)
    return program


def both_ways(function, *data):
    """The results of a model on data and a latent vector, and NumPy's on the same numbers."""

    @fo.model
    def model(data):
        found = function(*data.values(), fo.sample("v", dist.Normal(0, 1), shape=3) * 1.0 + 0.0)
        return {f"r{i}": x for i, x in enumerate(found)}

    draws = fo.simulate(model(dict(enumerate(data))), 1, seed=1)
    expected = function(*(x.copy() for x in data), draws["v"][0].copy())
    return [draws[f"r{i}"][0] for i in range(len(expected))], expected


def assert_as_numpy(function, *data, note=""):
    for found, expected in zip(*both_ways(function, *data), strict=True):
        assert found.shape == np.shape(expected), note
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9, err_msg=note)


def test_random_programs_act_as_in_numpy_or_are_refused():
    agreed, seeds = 0, range(400)
    for seed in seeds:
        program = random_program(seed)

        def run(x, w, y, v, program=program, has_latent=seed % 2):
            return execute(program, [x, w, y, v if has_latent else y[:3] * 1])

        try:
            assert_as_numpy(run, *inputs(seed)[:3], note=f"{seed}: {program}")
            agreed += 1
        except TracingError:
            pass
        except ValueError as error:  # np.add.at alone ignores that a diagonal is read-only
            assert "read-only" in str(error) and "np.add.at" in str(program)
    assert agreed > len(seeds) / 2


@pytest.mark.parametrize("line", WRITING)
def test_no_write_to_data_is_refused(line):
    program = [("a[1:]", 1, 1), ("a.T", 1, 1), (line, 1, 1 if "[-1] +=" not in line else 2)]
    program[2] = (line, 1, 6 if line in ("a[-1] += b", "a.T[0] = b") else 1)
    program.insert(2, ("a[0]", 0, 0))
    assert_as_numpy(lambda *arrays: execute(program, list(arrays)), *inputs(0)[:3])


def test_writes_of_latents_have_gradients():
    def writes(m, v):
        m, out = m * 1.0, v * 0.0
        for column in m.T:
            column -= column.mean()
        bump(out, v)
        out[[0, 2]] *= m[1, :2]
        m[0] = np.exp(out)
        m[1:] += m[:-1]
        return m, out

    check(writes, *inputs(1)[1::2])


def test_a_site_keeps_the_values_that_it_was_given():
    @fo.model
    def model(x):
        mu = x * 1.0
        d = dist.Uniform(mu, mu + 1)
        fo.observe("before", d)
        mu += 100
        fo.observe("after", dist.Uniform(mu, mu + 1))

    draws = fo.simulate(model(np.zeros(2)), 5, seed=1)
    assert draws["before"].max() < 1 and draws["after"].min() > 100


def test_writes_do_not_reach_the_next_run():
    @fo.model
    def model(*columns):
        columns[0][:] += 1
        return {"x": columns[0] + 0 * fo.sample("a", dist.Normal())}

    bound = model(np.zeros(2))
    assert [fo.simulate(bound, 1, seed=1)["x"].tolist() for _ in range(2)] == [[[1, 1]]] * 2


def test_columns_centred_in_place_keep_their_fitted_means():
    @fo.model
    def model(x, y=None):
        for column in x.T:
            column -= column.mean()
        fo.observe("y", dist.Normal(x @ fo.sample("b", dist.Normal(0, 5), shape=3), 1), y)
        return {"x": x}

    x = inputs(2)[0] + 10
    post = fo.infer(model(x, (x - x.mean(0)) @ [2, 0, -1]), seed=1)
    np.testing.assert_allclose(post.predict(model(x[:4] + 1))["x"][0, 0], x[:4] + 1 - x.mean(0))


def edits_of(text, given):
    def function(x, v):
        names = {"np": np, "x": x, "v": v, "fo": fo}
        exec(text, names)
        return [names["out"]]

    return both_ways(function, given)


TABLE = pd.DataFrame({"p": [1.0, 2.0, 6.0], "q": [0.0, 1.0, 5.0]})


@pytest.mark.parametrize(
    "text",
    [
        "x['p'] -= x['p'].mean(); out = x @ v[:2]",
        "x.p *= 2; out = x['p'] + x.to_numpy()[:, 0]",
        "y = x; x -= x.mean(); out = y.q",
    ],
)
def test_writes_to_a_table_act_as_in_pandas(text):
    np.testing.assert_allclose(*np.squeeze(edits_of(text, TABLE)))


@pytest.mark.parametrize(
    ("text", "given", "words"),
    [
        ("x.iloc[0, 0] = 9; out = x.p", TABLE, "may share"),
        ("c = x.p; c -= 1; out = x @ v[:2]", TABLE, "may share"),
        ("x.ravel()[0] = 9; out = x", np.ones((2, 2)), "may share"),
        ("np.asarray(x)[0] = 9; out = x + 1", np.ones(2), "np.array"),
        ("held = np.asarray(x); x += 1; out = held", np.ones(2), "np.array"),
        ("out = np.zeros(3); out += v", np.ones(2), r"a = a \+ b"),
        ("out = fo.scan(lambda s, r: s + x.__iadd__(1)[0], 0, x)", np.ones(2), "in the state"),
    ],
)
def test_writes_that_cannot_be_followed_are_refused(text, given, words):
    with pytest.raises(TypeError, match=words):
        edits_of(text, given)


def test_a_step_may_write_to_its_own_state():
    @fo.model
    def model(rows):
        def step(state, row):
            state += row
            state *= 2
            return state

        return {"last": fo.scan(step, fo.sample("a", dist.Normal(), shape=2) * 0, rows)}

    assert fo.simulate(model(np.ones((3, 2))), 1, seed=1)["last"].tolist() == [[14, 14]]


WHOLE, TENTHS = np.arange(1.0, 2001), np.arange(-200, 201) / 10
EXACT = {
    "log10": (np.log10, 10.0 ** np.arange(23)),
    "log2": (np.log2, 2.0 ** np.arange(-1074, 1024)),
    "exp2": (np.exp2, np.arange(-1074.0, 1024)),
    "exp10": (special.exp10, np.arange(16.0)),
    "powers": (lambda x: x[:, None] ** np.arange(9.0), np.arange(-59.0, 60)),
    "roots": (lambda x: np.stack([(x**4) ** 0.25, (x**2) ** 1.5]), WHOLE),
    "hypot": (lambda x: np.hypot(3 * x, 4 * x), 2.0 ** np.arange(-1000, 1000, 50)),
    "gamma": (special.gamma, np.arange(1.0, 20)),
    "floor_divide": (lambda x: x[:, None] // np.array([0.1, -0.1, 0.3, 1, 7, np.inf]), TENTHS),
    "remainder": (lambda x: x[:, None] % np.array([0.1, -0.1, 0.3, 1, -7, 1e300]), TENTHS),
    "large remainders": (lambda x: np.stack([x % 7, np.fmod(-x, 0.1)]), WHOLE**7),
    "rint": (np.rint, np.array([0.49999999999999994, 0.5, 1.5, -2.5, 2.0**52 + 1, -0.7])),
    "round": (lambda x: np.stack([np.round(x / 7, 2), np.round(x * 55, -2)]), WHOLE),
    "interp": (lambda x: np.interp(x, x, np.cumsum(np.full(len(x), 0.1)) ** -3), WHOLE[:2]),
    "argmax": (lambda x: np.stack([x.argmax(), x.argmin()]), np.array([1, np.nan, 3, np.nan])),
    "truths": (
        lambda x: np.stack([(x > 0) + (x > 1), (x > 0) + True, np.maximum(x > 0, x > 1) + (x > 2)]),
        TENTHS,
    ),
    "more truths": (lambda x: np.diff(x % 2 == 0) + ((x > 0) @ (x > 3)) * (x[1:] < 0), WHOLE[:9]),
}


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("in_scan", [False, True])
def test_arithmetic_on_data_is_exact_where_numpy_is(name, in_scan):
    function, x = EXACT[name]
    with np.errstate(all="ignore"):
        expected = function(x)

    @fo.model
    def model(x):
        fo.sample("a", dist.Normal())
        if not in_scan:
            return function(x)
        return fo.scan(lambda _, row: function(row), np.zeros(expected.shape), x[None])

    np.testing.assert_array_equal(fo.simulate(model(x), 1, seed=1)["value"][0], expected)


def test_cube_roots_of_cubes_are_whole():
    assert np.array_equal(both_ways(lambda x, v: [np.cbrt(-(x**3))], WHOLE)[0][0], -WHOLE)


def test_data_compare_with_numpys_own_numbers():
    def function(t, dose, v):
        return [np.log(t) >= np.log(np.arange(1.0, 201)), dose == 0.1, dose[1:] <= 0.3]

    assert_as_numpy(function, WHOLE[:200], np.array([0.1, 0.3], np.float32))


@pytest.mark.filterwarnings("ignore:you are shuffling")
def test_shuffling_a_matrix_is_refused():
    with pytest.raises(TypeError, match="repeat rows"):
        fo.model(lambda x: np.random.default_rng(0).shuffle(x))(np.eye(6)).trace()
