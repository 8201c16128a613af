import numpy as np
import pytest

from foerster.inference.mcmc import banded, metric
from foerster.inference.mcmc.preconditioner import Preconditioner


def fit(thetas, gradients, most):
    n = thetas.shape[1]
    start = Preconditioner(np.full(n, 7.0), np.empty((0, n)), np.empty(0), banded.NONE)
    # A fit reads up to a vector past the last row.
    thetas, gradients = (np.append(x, np.zeros((8, n)), 0)[:-8] for x in (thetas, gradients))
    return metric.fit(thetas, gradients, start, most, cost=1e9)


def covariance_of(p):
    root = p.scale[:, None] * (np.eye(len(p.scale)) + p.basis.T * (p.stretch - 1) @ p.basis)
    return root @ root.T


def gaussian(root, count):
    z = np.random.default_rng(0).normal(size=(count, len(root)))
    return 1e3 + z @ root.T, -np.linalg.solve(root.T, z.T).T


@pytest.mark.parametrize("n", [2, 7, 8, 21])
def test_a_few_more_draws_than_dimensions_determine_a_gaussian(n):
    rng = np.random.default_rng(n)
    root = 10.0 ** rng.uniform(-3, 3, (n, 1)) * (rng.normal(size=(n, n)) + 3 * np.eye(n))
    thetas, gradients = gaussian(root, n + 10)
    found, misfit, _ = fit(thetas, gradients, n)
    whitened = np.linalg.solve(root, np.linalg.solve(root, covariance_of(found)).T)
    np.testing.assert_allclose(whitened, np.eye(n), atol=1e-3)
    assert misfit < 1e-6


def test_a_low_rank_fit_finds_the_one_narrow_direction():
    direction = np.full(100, 0.1)
    root = np.eye(100) - 0.99 * np.outer(direction, direction)
    found, _, balanced = fit(*gaussian(root, 200), most=10)
    sds = np.sqrt(
        np.linalg.eigvalsh(np.linalg.solve(root, np.linalg.solve(root, covariance_of(found)).T))
    )
    assert sds.max() / sds.min() < 2 and balanced  # under a diagonal it is 100


def test_a_column_that_never_moved_keeps_its_scale():
    thetas, gradients = gaussian(np.diag([1.0, 2.0, 3.0]), 30)
    thetas[:, 1] = gradients[:, 1] = 5.0
    found, misfit, balanced = fit(thetas, gradients, 3)
    np.testing.assert_allclose(found.scale, [1, 7, 3])
    assert (len(found.basis), misfit, balanced) == (0, 1.0, False)


def test_draws_come_back_from_their_innovations():
    rng = np.random.default_rng(0)
    band, x, g = rng.uniform(0, 0.5, (2, 50)), rng.normal(size=(3, 50)), rng.normal(size=(3, 50))
    before = x.copy(), g.copy()
    with banded.as_innovations(band, x, g):
        assert not np.allclose(x, before[0])
        np.testing.assert_allclose((x * g).sum(1), (before[0] * before[1]).sum(1))
    np.testing.assert_allclose((x, g), before, atol=1e-12)
