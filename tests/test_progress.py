import gc
import importlib
import io
import sys
import threading

import numpy as np
import pytest
from matplotlib.figure import Figure

import pyro_shuffle as ps
from pyro_shuffle import progress
from pyro_shuffle.cli import main
from pyro_shuffle.progress import counting, progress_bar, working

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")

X = np.linspace(-1, 1, 24)[:, None]
DATA = ps.Data(X, 2 * X[:, 0] + 0.1 * np.cos(np.arange(24)), groups=np.arange(24) % 12)
LOOPS = """
from pyro_shuffle.ops._jit import cached_njit

@cached_njit()
def twice(x):
    return 2 * x

@cached_njit()
def four_times(x):
    return twice(twice(x))
"""


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.written = threading.Condition()

    def isatty(self):
        return True

    def write(self, text):
        with self.written:
            self.written.notify_all()
            return super().write(text)

    def wait_for(self, text):
        with self.written:
            assert self.written.wait_for(lambda: text in self.getvalue(), timeout=60), self.getvalue()


def terminal(monkeypatch, delay=0.0):
    """Called inside a test, since pytest sets its own stream after the fixtures."""
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    monkeypatch.setattr(progress, "DELAY", delay)
    monkeypatch.setattr(progress, "TICK", 0.001)
    return screen


def every_task_is_slow(monkeypatch):
    """Each is drawn as it begins, so that a test depends on no timing."""

    class Tasks(list):
        def append(self, task):
            super().append(task)
            if self.is_shown:
                self.display._draw()

    class Display(progress._Display):
        def __init__(self, is_shown):
            super().__init__(False)
            self._tasks = Tasks()
            self._tasks.display, self._tasks.is_shown = self, is_shown

    monkeypatch.setattr(progress, "_Display", Display)
    return terminal(monkeypatch)


def test_a_slow_call_shows_its_innermost_task_and_clears_the_line(monkeypatch):
    screen = terminal(monkeypatch)
    with working("Writing", True), working("between"):
        for done in counting(range(2), "pictures"):
            with working("Drawing", False):
                screen.wait_for(f"Writing: pictures {done}/2 [")
    *_, last, rest = screen.getvalue().split("\r")
    assert last.isspace() and not rest and "\n" not in screen.getvalue()


def test_a_quick_call_shows_nothing(monkeypatch):
    screen = terminal(monkeypatch, delay=1e6)
    with working("Writing", True):
        progress._DISPLAY.get()._draw()
    assert not screen.getvalue()


def test_a_bar_takes_the_place_of_the_line(monkeypatch):
    screen = terminal(monkeypatch)
    with working("Fitting", True):
        screen.wait_for("Fitting [")
        with progress_bar("MCMC", 3, "draws", True) as bar:
            with working("compiling"):
                screen.wait_for("MCMC, compiling:   0%")
            bar.update(3)
    kept = screen.getvalue().split("\n")[0].split("\r")[-1]
    assert kept.startswith("MCMC: 100%")


def test_an_error_ends_the_display(monkeypatch):
    terminal(monkeypatch)
    with pytest.raises(ZeroDivisionError), working("Writing", True):
        for number in counting([0], "pictures"):
            1 / number
    for thread in threading.enumerate():
        if thread.name == "pyro-shuffle progress":
            thread.join(60)
            assert not thread.is_alive()
    assert progress._DISPLAY.get() is None


def test_a_fit_and_its_result_follow_one_setting(monkeypatch, tmp_path):
    def use(shown):
        result = ps.fit(ps.ShuffledRegression(), DATA, ps.MCMC(20, 20, 2), 0, progress=shown, linking="joint")
        result = ps.load(result.save(tmp_path / "fit.nc"), progress=shown)
        result.to_arviz("log_likelihood")
        result.effects()
        result.matches()
        result.pool(lambda table: ([1.0], [[1.0]]), n=2)
        ps.plots.predictive(result, ax=Figure().subplots())

    screen = every_task_is_slow(monkeypatch)
    use(False)
    assert not screen.getvalue()
    use(True)
    lines = ["Fitting: starting the chains", "Checking the fit: looking at misfit", "Saving", "Loading", "Listing"]
    lines += ["ArviZ: log-likelihood, draws 0/40", "effects: columns 0/1", "analysis: tables 0/2", "Drawing"]
    assert [line for line in lines if line not in screen.getvalue()] == []


def test_the_command_shows_progress_in_a_terminal_unless_it_is_quiet(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{row**0.5},{row + row % 3}\n" for row in range(20)))
    fit = ["fit", "rows.csv", "--paired", "--target", "y", "--method", "em", "--out", "fit"]
    screen = every_task_is_slow(monkeypatch)
    assert main(fit) == 0 and "Writing the results: pictures 0/" in screen.getvalue()
    assert main(["predict", "fit", "rows.csv"]) == 0 and "Predicting" in screen.getvalue()
    screen = every_task_is_slow(monkeypatch)
    assert main([*fit, "--quiet"]) == 0 and main(["predict", "fit", "rows.csv", "--quiet"]) == 0
    assert "\r" not in screen.getvalue()


def test_only_the_first_compile_is_announced_and_python_can_call_an_inner_loop(monkeypatch, tmp_path):
    (tmp_path / "some_loops.py").write_text(LOOPS)
    monkeypatch.syspath_prepend(tmp_path)
    loops = importlib.import_module("some_loops")
    for is_first in (True, False):
        screen = every_task_is_slow(monkeypatch)
        with working("Fitting", True):
            assert loops.four_times(3) == 12 and not loops.twice.signatures
            assert loops.twice(3) == 6
        assert ("Fitting: compiling" in screen.getvalue()) == is_first and gc.isenabled()
        loops = importlib.reload(loops)
