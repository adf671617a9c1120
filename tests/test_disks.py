"""A full disk, a home that cannot be written to, and other limits of the machine."""

import errno
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pyro_shuffle as ps
from pyro_shuffle import storage
from pyro_shuffle.cli import main
from pyro_shuffle.ops import _jit
from pyro_shuffle.runtime import checkpoint

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")
SHORT = ps.MCMC(draws=20, warmup=20, chains=2, thin=1)
X = np.random.default_rng(0).normal(size=(60, 2))
DATA = ps.Data(X[:, :1], X @ [2.0, 0.5], np.arange(60) // 3)


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def fit(**options):
    return ps.fit(ps.ShuffledRegression(), DATA, SHORT, seed=0, progress=False, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def result():
    return fit()


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setattr("pyro_shuffle.presentation.report.gallery", lambda *_: [])


@pytest.mark.parametrize("method", ["save", "report"])
def test_a_write_that_fails_says_why_and_keeps_the_earlier_file(result, method, tmp_path):
    path = getattr(result, method)(tmp_path / "earlier")
    before = contents(tmp_path)
    for size in (0, path.stat().st_size // 2, path.stat().st_size - 200):
        with pytest.raises(OSError, match=r"earlier' could not be written.*limit") as caught, files_of_at_most(size):
            getattr(result, method)(path)
        assert caught.value.errno == errno.EFBIG
        assert contents(tmp_path) == before


def test_a_report_goes_into_a_pipe(result, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    result.report(tmp_path / "pipe")
    assert b"<html" in os.read(reader, 200)
    os.close(reader)


def test_the_command_gives_one_message_and_keeps_the_earlier_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"x": X[:, 0], "y": X @ [2.0, 0.5], "site": np.arange(60) // 3}).to_csv("t.csv", index=False)
    commands = {
        "fit.nc": "fit t.csv --by site --target y --draws 20 --warmup 20 --out out",
        "new.csv": "predict out t.csv --out out/new.csv",
    }
    for name, command in commands.items():
        assert main(command.split()) == 0
        before = contents(tmp_path / "out")
        capsys.readouterr()
        with files_of_at_most(1000):
            status = main(command.split())
        (line,) = capsys.readouterr().err.splitlines()
        assert status == 2 and line.startswith(f"pyro-shuffle: error: 'out/{name}' could not be written")
        assert contents(tmp_path / "out") == before


def test_a_checkpoint_that_cannot_be_saved_warns_once_and_is_tried_again(result, tmp_path, monkeypatch):
    write = storage.write
    attempts = []

    def full_at_first(*arguments):
        attempts.append(arguments)
        if len(attempts) > 3:
            return write(*arguments)
        with files_of_at_most(100):
            return write(*arguments)

    monkeypatch.setattr(storage, "write", full_at_first)
    for name in ("_SOONEST", "_LATEST", "_SPARING"):
        monkeypatch.setattr(checkpoint, name, 0)
    with pytest.warns(RuntimeWarning, match="checkpoint was not saved") as caught:
        finished = fit(checkpoint=tmp_path / "run")
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1
    assert np.array_equal(finished.posterior["coef"], result.posterior["coef"])
    assert "resumed from a checkpoint" in str(fit(checkpoint=tmp_path / "run").plan)


def without_a_home(code, folder):
    """Run Python where no folder can be made in the home, not even by root."""
    settings = {name: value for name, value in os.environ.items() if not re.match("XDG_|NUMBA_|MPL", name)}
    settings |= {"HOME": os.devnull, "PYTHONPATH": str(Path(ps.__file__).parents[1])}
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_read_only_install_compiles_and_exports(result, tmp_path):
    source = "from pyro_shuffle.ops._jit import cached_njit\n@cached_njit()\ndef twice(x):\n    return 2 * x\n"
    for name in ("read_only", "full"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "loops.py").write_text(source)
    (tmp_path / "read_only" / "__pycache__").touch()
    result.save(tmp_path / "fit.nc")
    code = """
import resource, pyro_shuffle as ps, read_only.loops, full.loops
print(ps.load("fit.nc").to_arviz([]).posterior["coef"].shape, read_only.loops.twice(2))
resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
print(full.loops.twice(3))
"""
    assert without_a_home(code, tmp_path) == "(2, 20, 1) 4\n6\n"
    assert not list(tmp_path.rglob("*.nb[ic]"))


def test_a_loops_cache_follows_the_files_that_it_calls(tmp_path, monkeypatch):
    monkeypatch.setattr(_jit, "_FOLDER", tmp_path)
    (tmp_path / "inner").mkdir()
    (tmp_path / "caller.py").write_text("from pyro_shuffle.ops.inner import (\n    middle,\n)\n")
    (tmp_path / "inner" / "middle.py").write_text("from pyro_shuffle.ops.callee import step\n")

    def stamp(changed, source):
        (tmp_path / changed).write_text(source)
        _jit._stamp.cache_clear()
        return _jit._stamp(tmp_path / "caller.py")

    assert stamp("callee.py", "step = 1") == stamp("other.py", "step = 3") != stamp("callee.py", "step = 2")


def test_an_older_cache_may_name_a_type_that_is_gone(tmp_path, monkeypatch):
    gone = type("Gone", (), {"__module__": _jit.__name__})
    with monkeypatch.context() as patch:
        patch.setattr(_jit, "Gone", gone, raising=False)
        _jit._Index(str(tmp_path), "loop", "older")._save_index({gone: "loop.1.nbc"})
    assert _jit._Index(str(tmp_path), "loop", "newer").load("any signature") is None


def test_no_loop_insists_on_a_cache():
    sources = [path for path in Path(ps.__file__).parent.rglob("*.py") if path.name != "_jit.py"]
    assert [path.name for path in sources if re.search(r"\bcache(=|\": )True", path.read_text())] == []


@pytest.mark.parametrize("device", ["mps", "mps:0", "meta"])
def test_an_unsupported_device_is_refused_at_once(device):
    with pytest.raises(ValueError, match=f"device='{device}' is not supported"):
        fit(device=device)
