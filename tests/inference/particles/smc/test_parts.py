import threading
import time

import numpy as np
import pytest
from scipy import stats

import foerster as fo
from foerster import population
from foerster.inference.particles.lineage import Lineage, concentration
from foerster.inference.particles.smc.mixture import Mixture
from foerster.inference.workers import Workers
from tests.inference.particles.smc.targets import rate


def prior(at, position):
    return at.prior


def test_a_formula_sees_normalised_densities_and_natural_values():
    target, thetas = population.Target(rate([2, 3])), np.array([[-1.0], [0.5]])
    lam = np.exp(thetas[:, 0])
    expected = stats.gamma(0.5, scale=10).logpdf(lam) + thetas[:, 0]
    assert target.evaluate(prior, thetas) == pytest.approx(expected)
    found = target.evaluate(lambda at, p: p[1] * at.rows[p[0]] + at["lam"], thetas, (1, 0.3))
    assert found == pytest.approx(0.3 * stats.poisson(lam).logpmf(3) + lam)


def test_a_caller_names_the_keys_and_each_step_reads_its_own():
    asked, named = [], population.Keys(1, "mine")

    def keys(purpose, step):
        asked.append((purpose, step))
        return named(purpose, step)

    target, options = population.Target(rate([2, 3])), fo.SMC(particles=100)
    found = population.evolve(target, options, keys)
    assert len(set(asked)) == len(asked)
    assert {("start", 0), ("resampling", 1), ("moves", 1), ("moves", 2)} <= set(asked)
    assert np.array_equal(found.thetas, population.evolve(target, options, named).thetas)
    other = population.evolve(target, options, population.Keys(1, "yours"))
    assert not np.array_equal(found.thetas, other.thetas)


def test_workers_raise_the_failure_of_the_earliest_particle():
    tape, threads = population.Target(rate([1])).density(prior, ()).tape, set()

    def work(machine, rows):
        threads.add(threading.get_ident())
        time.sleep(0.05 if rows.start <= 20 < rows.stop else 0.002)
        for particle in (20, 50):
            if rows.start <= particle < rows.stop:
                raise LookupError(particle)

    with Workers(4) as workers, pytest.raises(LookupError, match="20"):
        workers.spread(tape, 60, work)
    assert len(threads) > 1


def test_a_mixture_finds_a_rare_cluster_and_leaves_a_gaussian_whole():
    thetas = np.random.default_rng(2).normal(size=(2000, 3))
    assert len(Mixture(thetas).parts) == 1
    thetas[:20] = 0.2 * thetas[:20] + [0, 12, 0]
    means = sorted(part.mean[1] for part in Mixture(thetas).parts[1:])
    assert means == pytest.approx([0, 12], abs=0.3)


def test_a_mixture_draws_from_its_own_density():
    rng = np.random.default_rng(3)
    thetas = rng.normal(size=(1000, 2)) @ [[1, 1], [0, 0.5]]
    thetas[:200, 0] += 9
    mixture = Mixture(thetas)
    draws = mixture.draw(rng.normal(size=(20_000, 2)), rng.uniform(size=20_000))
    ratios = stats.norm(0, 0.3).pdf(draws).prod(1) / np.exp(mixture.log_density(draws))
    assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios)


def test_families_stay_many_along_a_long_path():
    rng, lineage = np.random.default_rng(4), Lineage(np.arange(1000))
    for _ in range(2000):
        changes = rng.normal(size=1000)
        lineage.reweigh(changes - changes.mean())
        lineage.descend(np.sort(rng.integers(1000, size=1000)), 1000)
    assert 1 / concentration(lineage.families) > 30
    assert lineage.variance == pytest.approx(2000 * 1000, rel=0.1)
