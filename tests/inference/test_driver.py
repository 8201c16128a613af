import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import foerster as fo
from foerster.inference import driver, monitor
from foerster.inference.method import Run
from tests.models import BOOK, ROOT

pytestmark = pytest.mark.filterwarnings("ignore:Do not trust")
GOLF, SPAWN = BOOK["golf_logistic"], multiprocessing.get_context("spawn")


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(2, SPAWN) as executor:
        yield executor


@pytest.fixture
def short_slices(monkeypatch):
    monkeypatch.setattr(driver, "_SLICE_SECONDS", 0.002)


def map_tasks(executor, function, tasks):
    job = driver.Tasks("Mapping", "tasks", lambda task, budget: function(task), tasks, list)
    return driver.drive(job, Run(0, executor, None, None))


def once_under_way(monkeypatch, action):
    """Call `action` once, when the first draws have come back."""
    actions = [action]
    monkeypatch.setattr(
        monitor.Progress, "update", lambda self, done, note="": done and actions and actions.pop()()
    )
    return actions


def test_tasks_come_back_in_order_and_failures_as_themselves(pool):
    class Mine(Exception):
        pass

    def fail(task):
        raise Mine(task)

    for executor in (pool, None):
        assert map_tasks(executor, lambda f: f(), [lambda i=i: i for i in range(9)]) == [*range(9)]
        with pytest.raises(Mine):
            map_tasks(executor, fail, [1])
    with pytest.raises(TypeError, match="must be a concurrent.futures.Executor"):
        fo.infer(GOLF, executor=4)


def test_an_interrupt_cancels_tasks_and_keeps_finished_ones(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    class Stalling(ThreadPoolExecutor):
        """Runs its first task, and holds up the others."""

        def submit(self, *call):
            futures.append(super().submit(*call))
            super().submit(release.wait)
            return futures[-1]

    futures, release = [], threading.Event()
    once_under_way(monkeypatch, interrupt)
    with Stalling(1) as executor:
        with pytest.raises(KeyboardInterrupt):
            map_tasks(executor, abs, [-1, -2, -3])
        release.set()
    assert fo.partial() == [1]
    assert [future.cancelled() for future in futures] == [False, True, True]


@pytest.mark.parametrize("method", [fo.NUTS(draws=2000), fo.Metropolis()])
def test_a_process_pool_gives_the_local_draws(pool, short_slices, method):
    here, there = fo.infer(GOLF, method, seed=1), fo.infer(GOLF, method, seed=1, executor=pool)
    assert np.array_equal(here.table, there.table)
    assert all(np.array_equal(here.stats[name], there.stats[name]) for name in here.stats)
    assert np.array_equal(here.extend(50).table, there.extend(50, executor=pool).table)


def test_a_block_defined_in_main_reaches_the_workers():
    script = """
import multiprocessing, concurrent.futures
import foerster as fo
def density(x):
    return -x * x / 2
block, method = fo.Block({"x": "real"}, density), fo.Metropolis(draws=100)
with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
    a, b = (fo.infer(block, method, seed=1, executor=executor) for executor in (None, pool))
assert (a.table == b.table).all()
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


@pytest.mark.parametrize("stop", [KeyboardInterrupt, BrokenExecutor])
def test_finished_draws_outlive_an_interrupt_and_a_broken_pool(monkeypatch, short_slices, stop):
    method = fo.NUTS(draws=30_000, chains=2)
    with ProcessPoolExecutor(1, SPAWN) as executor:

        def action():
            if stop is KeyboardInterrupt:
                raise stop
            executor.submit(os._exit, 1)

        once_under_way(monkeypatch, action)
        with pytest.raises(stop, match=r"fo.partial\(\) returns"):
            fo.infer(GOLF, method, seed=1, executor=executor)
    monkeypatch.undo()
    post = fo.partial()
    whole = fo.infer(GOLF, fo.NUTS(draws=post.draws + 10, chains=2), seed=1)
    assert post.partial
    kept = [int(state["chain"]) for state in post.states]
    assert np.array_equal(post.extend(10).table, whole.table[kept])


def test_dask_gives_the_local_draws_though_a_worker_is_killed(monkeypatch, short_slices):
    import psutil
    from distributed import Client, LocalCluster

    method = fo.NUTS(draws=5000)
    here = fo.infer(GOLF, method, seed=1)
    local = {"host": "127.0.0.1", "dashboard_address": None}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        Client(cluster) as client,
    ):
        worker = psutil.Process(next(iter(client.run(os.getpid).values())))
        not_yet = once_under_way(monkeypatch, worker.kill)
        there = fo.infer(GOLF, method, seed=1, executor=client.get_executor())
        assert not not_yet
        assert map_tasks(client, abs, [-1, -2]) == [1, 2]
    assert np.array_equal(here.table, there.table)
