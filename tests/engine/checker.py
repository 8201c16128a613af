"""One check for any traced function: its value, its first two derivatives, and a batch."""

import numpy as np

from foerster.engine import graph
from foerster.engine.array.context import tracing
from foerster.engine.array.traced import Array, as_array, data
from foerster.engine.compile.tape import lower, value
from foerster.engine.graph import rewrite
from foerster.engine.graph.gradient import gradient
from foerster.engine.graph.operations import OPERATIONS


def parts(result):
    return list(result) if isinstance(result, (tuple, list)) else [result]


def flat(arrays):
    return np.concatenate([np.ravel(x) for x in arrays]).astype(float)


def traced(function, arrays):
    """A placeholder for all the arrays end to end, and the function's results on it."""
    source = graph.placeholder((sum(x.size for x in arrays),))
    with tracing():
        result = function(*map(Array, graph.split(source, [x.shape for x in arrays])))
        return source, [as_array(part).node for part in parts(result)]


def run(source, output, x):
    return lower(source, output).map(x[None])[0]


def close(found, expected, tolerance=1e-11):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, np.asarray(expected, float), rtol=tolerance, atol=tolerance)


def check_curvature(source, slopes, x):
    """Hold a product with the Hessian to central differences of the gradient."""
    direction = np.random.default_rng(1).uniform(0.5, 1.5, x.size)
    (product,) = gradient(graph.sum_all(slopes * graph.constant(direction)), [source])
    # Five points, since some gradients are themselves differences and need a long step.
    steps, weights = 2e-5 * np.array([[-2], [-1], [1], [2]]), np.array([1, -8, 8, -1]) / 24e-5
    nearby = lower(source, slopes).map(x + steps * direction)
    close(run(source, product, x), weights @ nearby, 1e-5 * max(1, abs(nearby).max(initial=0)))


def check(function, *arrays, reference=None, smooth=True, twice=True):
    """Hold `function` on traced arrays to `reference` (by default, itself) on plain ones."""
    reference, arrays = reference or function, [np.asarray(x, float) for x in arrays]
    expected, x = parts(reference(*arrays)), flat(arrays)
    source, nodes = traced(function, arrays)
    assert [node.shape for node in nodes] == [np.shape(part) for part in expected]
    output = graph.pack(nodes)
    close(run(source, output, x), flat(expected))

    with tracing():
        known = parts(function(*(data("x", array) for array in arrays)))
        for found, wanted in zip(known, expected, strict=True):
            close(value(as_array(found).node), wanted)

    if smooth:
        weights = np.random.default_rng(0).uniform(0.5, 1.5, output.size)
        (slopes,) = gradient(graph.sum_all(output * graph.constant(weights)), [source])

        def weighted(point):
            pieces = np.split(point, np.cumsum([array.size for array in arrays])[:-1])
            return weights @ flat(parts(reference(*map(np.reshape, pieces, map(np.shape, arrays)))))

        steps = 1e-6 * np.eye(x.size)
        differences = [(weighted(x + h) - weighted(x - h)) / 2e-6 for h in steps]
        close(run(source, slopes, x), differences, 1e-6 * max(1, abs(weighted(x))))
        if twice:
            check_curvature(source, slopes, x)
        output = graph.pack([output, slopes])

    for node in graph.order([output]):
        assert isinstance(node.attr, OPERATIONS[node.op].parameters), node.op

    rows = x * np.array([[1.0], [0.99], [0.98]])
    stacked = graph.placeholder((x.size, len(rows)))
    batch = rewrite.Batch({source: stacked}, len(rows))(output)
    together = run(stacked, batch, rows.T.ravel()).reshape(output.size, len(rows))
    close(together.T, lower(source, output).map(rows), 1e-9)
