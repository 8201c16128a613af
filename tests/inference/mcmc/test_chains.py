import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import foerster as fo
from foerster import dist
from foerster.inference import driver, monitor
from tests.models import BOOK, ROOT

pytestmark = pytest.mark.filterwarnings("ignore:Do not trust")
GOLF = BOOK["golf_logistic"]


def assert_same(a, b):
    assert np.array_equal(a.table, b.table)
    assert all(np.array_equal(a.stats[name], b.stats[name]) for name in b.stats)


@pytest.mark.parametrize("method", [fo.NUTS, fo.Metropolis])
def test_500_draws_extended_by_500_equal_1000(method):
    half, whole = (fo.infer(GOLF, method(draws=n), seed=1, threads=n // 500) for n in (500, 1000))
    assert_same(half.extend(500), whole)
    assert_same(half.extend(1).extend(499), whole)
    assert half.draws == 500
    assert half.extend(500).method == whole.method


@pytest.mark.parametrize("method", [fo.NUTS, fo.Metropolis])
@pytest.mark.parametrize(
    ("done", "kept", "draws"), [([50, 40, 45], [0, 1, 2], 40), ([50, 0, 45], [0, 2], 45)]
)
def test_uneven_chains_are_rewound_and_keep_their_streams(monkeypatch, method, done, kept, draws):
    whole = fo.infer(GOLF, method(draws=100, chains=3), seed=1)

    def stop_early(loop):
        for index, wanted in loop.job.unfinished().items():
            if done[index]:
                short = wanted._replace(room=tuple(x[: done[index]] for x in wanted.room))
                loop.job.accept(index, loop.job.advance(short, driver.Budget(loop.workers)))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(driver._Loop, "run", stop_early)
        with pytest.raises(KeyboardInterrupt, match=rf"{draws} draws each. fo.partial\(\)"):
            fo.infer(GOLF, whole.method, seed=1)
    post = fo.partial()
    assert post.partial
    assert "stopped early" in repr(post)
    longer = post.extend(100 - draws)
    assert np.array_equal(longer.table, whole.table[kept])
    assert not longer.partial


CHILD = """
import sys, signal
import foerster as fo
from tests.models import BOOK
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    fo.infer(BOOK["radon"], fo.NUTS(draws=400_000, chains=2), seed=1, progress=True)
except KeyboardInterrupt as stop:
    print(stop)
    fo.partial().save(sys.argv[1])
"""


def test_a_real_interrupt_keeps_the_first_draws_of_the_run(tmp_path):
    path = tmp_path / "partial.nc"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CHILD, path], cwd=ROOT, **pipes) as child:
        next(line for line in child.stderr if "/800000" in line and " 0/" not in line)
        child.send_signal(signal.SIGINT)
        assert "fo.partial() returns" in child.communicate(timeout=120)[0]
    post = fo.load(path, BOOK["radon"])
    assert post.partial
    whole = fo.infer(BOOK["radon"], fo.NUTS(draws=post.draws + 10, chains=2), seed=1)
    kept = [int(state["chain"]) for state in post.states]
    assert np.array_equal(post.extend(10).table, whole.table[kept])


def test_an_interrupt_in_warm_up_leaves_no_stale_draws(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monitor.keep("an older run", "")
    monkeypatch.setattr(driver, "wait", interrupt)
    with pytest.raises(KeyboardInterrupt, match="in warm-up"):
        fo.infer(GOLF, fo.Metropolis(warmup=10**9))
    with pytest.raises(ValueError, match="No run was interrupted"):
        fo.partial()


def test_the_bar_counts_warm_up_and_stays_away_from_short_runs(capsys, monkeypatch):
    def slow(x):
        time.sleep(0.0005)
        return -x * x / 2

    block, method = fo.Block({"x": "real"}, slow), fo.Metropolis(draws=10, warmup=800, chains=1)
    fo.infer(block, method, progress=True)
    assert "warm-up" in capsys.readouterr().err
    monkeypatch.setattr(monitor, "_QUIET_SECONDS", 1e9)
    fo.infer(GOLF)
    assert not capsys.readouterr().err


def test_draws_that_cannot_fit_in_memory_are_refused():
    with pytest.raises(ValueError, match="GB"):
        fo.infer(GOLF, fo.NUTS(draws=10**12))
    with pytest.raises(ValueError, match="GB"):
        fo.infer(GOLF, fo.NUTS(draws=10)).extend(10**12)


def test_an_exception_in_a_block_ends_an_endless_run_as_itself():
    calls, failure = [], ZeroDivisionError("mine")

    def density(x):
        calls.append(x)
        if len(calls) > 300:
            raise failure
        return -x * x / 2

    with pytest.raises(ZeroDivisionError) as caught:
        fo.infer(fo.Block({"x": "real"}, density), fo.Metropolis(thin=10**9))
    assert caught.value is failure


def test_a_discrete_latent_is_refused_by_nuts():
    with pytest.raises(TypeError, match="'k'.*fo.Metropolis"):
        fo.infer(fo.model(lambda: fo.sample("k", dist.Poisson(3)))())
