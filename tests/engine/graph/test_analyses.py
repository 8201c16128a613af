"""`source_of` and `affine` against NumPy, and the table of operations against its users."""

from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foerster.engine import graph
from foerster.engine.array.context import tracing
from foerster.engine.array.traced import Array, data
from foerster.engine.compile.assembler import HANDLERS
from foerster.engine.compile.tape import lower
from foerster.engine.graph import rewrite
from foerster.engine.graph.affine import affine, coefficient_of
from foerster.engine.graph.bounds import bounds
from foerster.engine.graph.operations import OPERATIONS
from foerster.engine.graph.provenance import elements, origins, source_of
from foerster.engine.graph.values import value
from tests.engine.checker import close, run

RNG = np.random.default_rng(0)
X, W, M = RNG.normal(size=(3, 4)), RNG.normal(size=(3, 4)), RNG.normal(size=(4, 4))
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

# Each takes an array of shape (3, 4) to another.
MOVES = [
    lambda x: x[::-1],
    lambda x: x[:, [3, 0, 0, 1]],
    lambda x: x.T.reshape(3, 4),
    lambda x: np.broadcast_to(x[1], (3, 4)),
    lambda x: np.broadcast_to(x[:, 2:3], (3, 4)),
    lambda x: np.broadcast_to(x[2, 1], (3, 4)),
    lambda x: np.concatenate([W, x, x])[3:6],
]
# These also take a single number that is no source.
LINEAR = [
    *(lambda x, c, move=move: move(x) for move in MOVES),
    lambda x, c: c * x - W,
    lambda x, c: (W + c * W - x) / np.exp(c * W),
    lambda x, c: x + x,
    lambda x, c: x - x.mean(),
    lambda x, c: x * W + x.sum(0) - x.sum(1, keepdims=True) / c,
    lambda x, c: np.cumsum(x, 1) - np.cumsum(x[::-1], 0),
    lambda x, c: x @ (c * M),
    lambda x, c: M[:3, :3] @ x + (W @ x[0])[:, None] + x[1] @ M,
    lambda x, c: np.concatenate([x[:1], np.sin(c * W[:1]), -x[2:]]),
]


@seeded
@given(st.lists(st.sampled_from(MOVES), max_size=4))
def test_source_of_finds_the_elements_that_numpy_moves(moves):
    x, at = graph.placeholder(X.shape), np.array([[11, 0], [5, 5], [2, 7]])
    moved, expected = (reduce(lambda x, move: move(x), moves, start) for start in (Array(x), X))
    source, positions = source_of(moved.node, at)
    assert source is x
    assert np.array_equal(X.flat[positions], expected.flat[at])
    picked = graph.broadcast_to(elements(moved.node, at.ravel()), (6,))
    assert np.array_equal(run(x, picked, X.ravel()), expected.flat[at.ravel()])


def test_source_of_stops_where_elements_have_no_one_source():
    a, b, at = graph.placeholder((3,)), graph.placeholder((2,)), np.array([4, 0])
    packed = graph.pack([a, graph.constant([]), b])
    assert [x.tolist() for x in origins(packed, at)] == [[2, 0], [1, 0]]
    wild, unknown = graph.take(a, graph.constant([0, 0, 0, 0, 3])), graph.take(a, packed)
    for node in (packed, wild, unknown, -packed):
        assert source_of(node, at)[0] is node
    assert source_of(packed, at[:1])[0] is b
    assert source_of(packed, at[:1], lambda node: node is packed)[0] is packed


@seeded
@given(st.lists(st.sampled_from(LINEAR), max_size=3))
def test_the_terms_of_an_affine_map_give_its_matrix_and_offset(steps):
    def function(x, c):
        return reduce(lambda x, step: step(x, c), steps, x)

    x, c = graph.placeholder(X.shape), graph.placeholder(())
    terms = affine(function(Array(x), Array(c)).node, [x], most=10_000)
    at_c = {c: graph.constant(0.7)}
    terms = [
        term._replace(**dict(zip(("scale", "weights"), rewrite.substitute(term[1:3], at_c))))
        for term in terms
    ]
    offset = np.broadcast_to(value(coefficient_of(graph.ONE, terms, X.shape)), X.shape)
    matrix = sum(value(term.scale) * term.matrix(X.size) for term in terms if term.source is x)
    close(offset, function(0 * X, 0.7))
    close(X.ravel() @ matrix + offset.ravel(), function(X, 0.7).ravel())


@pytest.mark.parametrize(
    "function", [np.exp, abs, lambda x: x * x[0], lambda x: 1 / x, lambda x: x @ x.T, np.max]
)
def test_what_is_not_affine_is_not_taken_for_it(function):
    x = graph.placeholder(X.shape)
    assert affine((function(Array(x)) + 1).node, [x]) is None


def test_an_affine_map_stays_small_or_is_given_up():
    x = graph.placeholder((100_000,))
    assert len(affine(reduce(lambda y, _: y + y / 2 + 1, range(40), x), [x])) == 2
    assert affine(graph.cumsum(x, 0), [x]) is None


def test_every_operation_has_a_handler_and_the_rules_of_its_kind():
    computed = {
        op: row for op, row in OPERATIONS.items() if row.kind not in ("constant", "label", "host")
    }
    assert computed.keys() - HANDLERS.keys() == {"input", "reshape", "logsumexp"}
    moves = {op for op, row in computed.items() if row.kind == "move"}
    assert moves == {op for op, row in computed.items() if row.index_map}
    assert all(row.batch for row in computed.values() if row.kind in ("move", "axis"))


def test_a_listener_sees_each_call_that_can_drop_an_axis():
    class Listener:
        names = []

        def intercept(self, name, function, args, options):
            self.names.append(name)
            with tracing():
                return function(*args, **options)

    x = data("x", X)
    with tracing(Listener()):
        found = [np.exp(x) + 1, x.sum(0), np.add.reduce(x), x @ M, X.T @ x, x[1], x.nonzero()[0]]
    assert Listener.names == ["sum", "add.reduce", "matmul", "matmul", "getitem", "nonzero"]
    close(value(found[1].node), X.sum(0))


@pytest.mark.parametrize("sign", [1.0, -1.0, np.array([1.0, -1.0])])
@pytest.mark.parametrize(("op", "low"), [("ndtr", 0), ("erf", -1), ("tanh", -1)])
def test_a_sigmoid_of_one_sign_keeps_to_half_of_its_range(op, low, sign):
    x = graph.placeholder((2,))
    y = graph.apply(op, graph.apply("exp", x) * graph.constant(sign))
    middle = (low + 1) / 2
    expected = (middle if np.all(sign > 0) else low, middle if np.all(sign < 0) else 1)
    assert bounds(y) == expected
    found = lower(x, y).map(np.linspace(-800, 800, 8000).reshape(-1, 2))
    assert (found.min(), found.max()) == expected
