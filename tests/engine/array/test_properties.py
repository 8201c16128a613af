"""Random expressions and random indexes, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from scipy import special

from foerster.engine import graph
from foerster.engine.array.traced import Array
from foerster.engine.compile.tape import lower, total
from foerster.engine.graph import rewrite
from foerster.engine.graph.gradient import gradient
from foerster.engine.vm.machine import Machine
from tests.engine.checker import check, close, flat, run, traced

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=120)


def numbers(shape, seed=0):
    return np.random.default_rng(seed).uniform(-1.5, 1.5, shape)


# Each step maps two arrays that broadcast to (3, 9) to another, and keeps it moderate in size.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: a - 0.7 * b,
    lambda a, b: np.tanh(a) * b,
    lambda a, b: a / (1 + b**2),
    lambda a, b: -a,
    lambda a, b: np.sin(a) ** 2,
    lambda a, b: np.exp(np.cos(a)),
    lambda a, b: np.log(special.expit(a)),
    lambda a, b: np.logaddexp(a, b),
    lambda a, b: np.maximum(a, b + 0.123),
    lambda a, b: np.where(a > 0.0123, np.sqrt(abs(a) + 1), b),
    lambda a, b: np.mean(a) + b,
    lambda a, b: np.sum(np.sin(a) * b) / 9,
    lambda a, b: np.broadcast_to(a, (3, 9)).mean(0),
    lambda a, b: np.broadcast_to(a, (3, 9)).cumsum(1) / 9,
    lambda a, b: np.broadcast_to(a, (3, 9))[[2, 0, 0]],
    lambda a, b: np.broadcast_to(a, (3, 9))[1] * np.ravel(b)[-1],
    lambda a, b: np.broadcast_to(a, (3, 9))[:, 4:5],
    lambda a, b: np.broadcast_to(a, (3, 9)).T.reshape(3, 9),
    lambda a, b: (np.broadcast_to(a, (3, 9)) @ np.tanh(np.broadcast_to(b, (3, 9))[0]))[:, None] / 3,
    lambda a, b: np.concatenate([np.broadcast_to(a, (3, 9))[0, 2:], np.ravel(b)[:1], [0.5]]),
]
PLACES = st.integers(1, 6)
PROGRAMS = st.lists(st.tuples(st.sampled_from(STEPS), PLACES, PLACES), min_size=2, max_size=9)


@seeded
@given(PROGRAMS, st.integers(0, 1000))
def test_random_expressions(program, seed):
    def expression(*inputs):
        values = [numbers(9, 1), 0.4, *inputs]
        for step, first, second in program:
            values.append(step(values[-first], values[-second]))
        return values[-1], values[-2]

    shapes = [(), (9,), (3, 1), (3, 9)]
    arrays = [numbers(shape, [seed, place]) for place, shape in enumerate(shapes)]
    check(expression, *arrays)
    source, nodes = traced(expression, arrays)
    varying, known = total(nodes)
    close(run(source, varying + known, flat(arrays)), [flat(expression(*arrays)).sum()], 1e-9)


@st.composite
def indexes(draw):
    shape = draw(hnp.array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=3))
    if draw(st.booleans()):
        return shape, draw(hnp.basic_indices(shape, allow_newaxis=True))
    key, length = [], draw(st.integers(0, 3))
    for size in shape[: draw(st.integers(1, len(shape)))]:
        choices = [st.slices(size)]
        if size:
            picks = st.sampled_from([(length,), (2, 1)]).flatmap(
                lambda picked, n=size: hnp.arrays(int, picked, elements=st.integers(0, n - 1))
            )
            choices += [st.integers(-size, size - 1), picks]
        key += [None] * draw(st.integers(0, 1)) + [draw(st.one_of(choices))]
    if len([k for k in key if k is not None]) == len(shape) and draw(st.booleans()):
        key.insert(draw(st.integers(0, len(key))), ...)
    return shape, tuple(key)


@settings(seeded, max_examples=400)
@given(indexes())
def test_indexing_follows_numpy(case):
    shape, key = case
    check(lambda x: x[key], numbers(shape))


def test_masks():
    x = numbers((3, 4, 2))
    rows, cells = np.array([True, False, True]), numbers((3, 4)) > 0
    check(lambda x: (x[rows], x[cells], x[:, cells[0]], x[rows, 1:, 0], x[..., [False, True]]), x)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_empty_arrays(shape):
    def uses(empty, x):
        joined = np.concatenate([empty.ravel(), x])
        products = empty.T @ empty, empty * x[0], np.exp(empty).sum() + x, np.prod(empty, 0)
        return *products, joined, np.cumsum(empty, 0), empty.sum(-1), x[:0].sum()

    check(uses, np.empty(shape), numbers(3))


WILD = [-1.0, 4.0, 0.5, 1e9, -1e9, 2.0**63, 1e300, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("width", [1, 3, 9])
@pytest.mark.parametrize("batched", [False, True])
def test_no_index_reads_or_writes_out_of_bounds(width, batched):
    table = numbers((4, width))
    source, (picked,) = traced(lambda x, i: x[i], [table, np.zeros(2)])
    (slopes,) = gradient(graph.sum_all(picked), [source])
    output = graph.pack([picked, slopes])
    if batched:
        stacked = graph.placeholder((source.size, 2))
        source, output = stacked, rewrite.Batch({source: stacked}, 2)(output)
    machine = Machine(lower(source, output))
    for index in WILD:
        x = flat([table, [2, index]])
        found = machine.map(np.repeat(x, 1 + batched)[None])[0][:: 1 + batched]
        close(found[: 2 * width], flat([table[2], np.full(width, np.nan)]))
        close(found[2 * width : -2], np.repeat([0, 0, 1, 0], width))
        close(machine.input[:: 1 + batched], x)


@pytest.mark.parametrize("index", [*WILD, 3.0])
def test_one_wild_index_does_not_spill_into_another_axis(index):
    table = numbers((5, 3))
    source, nodes = traced(lambda x, i: (x[1, i], x[i + 1 / 3, 0], x[:, i]), [table, np.zeros(())])
    assert np.isnan(run(source, graph.pack(nodes), flat([table, index]))).all()


@pytest.mark.parametrize("index", WILD)
def test_a_known_index_out_of_range_is_refused(index):
    with pytest.raises(ValueError, match="0 to 3"):
        Array(graph.placeholder((4,)))[np.array([0, index])]
