"""What a run shows while it lasts, and what it leaves when it is stopped."""

import io
import sys
from types import SimpleNamespace

import numba
import pytest
from numba.extending import overload

import foerster as fo
from foerster import dist
from foerster.inference import monitor


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Cell(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize("method", [fo.NUTS(), fo.Metropolis(), fo.SMC(), fo.ParticleFilter()])
def test_an_interrupt_while_tracing_leaves_no_earlier_draws(method):
    @fo.model
    def stopped():
        fo.sample("x", dist.Normal(0, 1))
        raise KeyboardInterrupt

    monitor.keep("an older run", "")
    with pytest.raises(TypeError):
        fo.infer(stopped(), "NUTS")
    assert fo.partial() == "an older run"
    with pytest.raises(KeyboardInterrupt):
        fo.infer(stopped(), method)
    with pytest.raises(ValueError, match="No run was interrupted"):
        fo.partial()


def test_a_file_gets_a_few_plain_lines_in_an_hour(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: done / 10)
    monkeypatch.setattr(monitor, "time", clock)
    done = 0
    with monitor.Progress(None, 36_000, "NUTS", "draws") as progress:
        for done in range(36_000):
            progress.update(done)
    written = capsys.readouterr().err
    assert "\r" not in written
    assert len(written.splitlines()) == 12
    assert "20480/36000" in written


@pytest.mark.parametrize("screen", [Terminal, Cell])
def test_a_screen_gets_a_bar_that_says_when_numba_compiles(monkeypatch, screen):
    monkeypatch.setattr(sys, "stderr", screen())
    monkeypatch.setattr(monitor, "_REDRAW_SECONDS", 0)

    def nothing():
        pass

    @overload(nothing)
    def tick_during_compilation():
        progress.update(0, "warm-up 20")
        return lambda: None

    with monitor.Progress(True, 10, "NUTS", "draws") as progress:
        numba.njit(lambda: nothing())()
        during = sys.stderr.getvalue().split("\r")[-1]
        progress.update(0, "warm-up 30")
        after = sys.stderr.getvalue().split("\r")[-1]
    assert "compiling" in during and "warm-up" not in during
    assert "warm-up 30" in after


@pytest.mark.filterwarnings("ignore::foerster.InferenceWarning")
@pytest.mark.parametrize("entry", ["extend", "calibrate", "stream", "push"])
def test_no_other_run_leaves_earlier_draws_either(monkeypatch, entry):
    @fo.model
    def mean(y):
        fo.observe("y", dist.Normal(fo.sample("mu", dist.Normal(0, 1)), 1), y)

    def press(*arguments, **options):
        raise KeyboardInterrupt

    model = mean([1.0, 2.0])
    post, live = fo.infer(model, seed=1), fo.stream(model, fo.SMC(), seed=1)
    runs = {
        "extend": lambda: post.extend(10),
        "calibrate": lambda: fo.calibrate(model),
        "stream": lambda: fo.stream(model, fo.SMC()),
        "push": lambda: live.push(y=3.0),
    }
    monitor.keep("an older run", "")
    monkeypatch.setattr(type(model), "trace", press)
    monkeypatch.setattr(type(post), "fitted", press)
    with pytest.raises(KeyboardInterrupt):
        runs[entry]()
    with pytest.raises(ValueError, match="No run was interrupted"):
        fo.partial()
