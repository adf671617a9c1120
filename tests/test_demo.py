import contextlib
import io
import re
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from sklearn.linear_model import LinearRegression

import pyro_shuffle as ps
from pyro_shuffle import demo
from pyro_shuffle.cli import main


@pytest.fixture(scope="module")
def run(tmp_path_factory, device):
    """The folder in which the demo ran with its default paths and short chains, and what it printed."""
    folder = tmp_path_factory.mktemp("demo")
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(demo, "METHOD", ps.MCMC(draws=100, warmup=60, chains=2, thin=1))
        assert main(["demo", "--device", str(device)]) == 0
    return folder, printed.getvalue()


def printed_slopes(text, name):
    """(features, 3): each slope, and the ends of its interval."""
    (line,) = (line for line in text.splitlines() if line.startswith(name))
    return np.array(re.findall(r"-?\d+\.\d", line), float).reshape(-1, 3)


@pytest.fixture(scope="module")
def truth():
    patients = demo.patients()
    return LinearRegression().fit(patients[demo.FEATURES], patients[demo.TARGET]).coef_


def test_the_paired_slopes_are_those_of_least_squares(run, truth):
    slopes, lower, upper = printed_slopes(run[1], demo.PAIRED).T
    assert (abs(slopes - truth) < 0.15 * (upper - lower) + 0.05).all()


def test_the_shuffled_fit_recovers_what_a_random_join_loses(run, truth):
    joined, shuffled = (printed_slopes(run[1], name)[:, 0] for name in (demo.JOINED, demo.SHUFFLED))
    assert (abs(shuffled - truth)[:2] < abs(joined - truth)[:2] / 2).all()


def test_the_real_key_raises_no_finding(device):
    assert not demo.posterior(ps.ShuffledRegression(), demo.data_sets()[demo.SHUFFLED], str(device)).diagnose()


def test_the_figure_is_saved_in_the_current_folder(run):
    folder, text = run
    assert {path.name for path in folder.iterdir()} == {"demo.png", "demo-shuffled.html", "demo-ncfr.html"}
    assert imread(folder / "demo.png")[..., :3].std() > 0
    assert "demo.png" in text


def test_each_model_gets_a_report(run):
    folder, text = run
    shuffled, factors = ((folder / f"demo-{name}.html").read_text("utf-8") for name in ("shuffled", "ncfr"))
    assert "coef[bmi]" in shuffled and "of 442 rows can be re-identified" in shuffled
    assert "coef[input 0, output 0]" in factors and "ps.plots.factor_mask" in factors
    assert "demo-shuffled.html" in text and "demo-ncfr.html" in text


def test_ncfr_finds_the_simulated_factors(run):
    assert f"Factors found: {demo.FACTORS}." in run[1]


def test_out_makes_its_folder(tmp_path, monkeypatch):
    slopes = pd.DataFrame({"mean": 1.0, "lower": 0.0, "upper": 2.0}, demo.FEATURES)
    result = Mock(**{"loadings.return_value.usage": [], "summary.return_value": slopes, "diagnose.return_value": []})
    monkeypatch.setattr(demo, "posterior", lambda *arguments: result)
    folder = tmp_path / "new" / "folder"
    main(["demo", "--out", str(folder)])
    assert (folder / "demo.png").is_file()
    assert [call.args[0].parent for call in result.report.call_args_list] == [folder, folder]


def test_an_unknown_device_is_a_usage_error(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path), "--device", "abacus"]) == 2
    assert "abacus" in capsys.readouterr().err


def test_a_file_in_place_of_the_folder_is_a_usage_error(tmp_path, capsys):
    (tmp_path / "taken").touch()
    assert main(["demo", "--out", str(tmp_path / "taken")]) == 2
    assert "taken" in capsys.readouterr().err
