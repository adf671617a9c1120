"""Shuffled NCFR from files: uneven groups, missing cells and several targets, through the command line and back."""

import numpy as np
import pandas as pd
import pytest

import pyro_shuffle as ps
from pyro_shuffle.cli import main

pytestmark = pytest.mark.filterwarnings("default::pyro_shuffle.FitWarning")

ROWS, TARGETS = 200, [f"y{column}" for column in range(12)]
FIT = f"--model ncfr --target {' '.join(TARGETS)} --chains 2 --seed 0 --out out"


@pytest.fixture
def tables(tmp_path, monkeypatch):
    """Paired inputs and outputs, with some empty cells. The first five rows use all five factors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pyro_shuffle.presentation.report.write", lambda _, path, *options: path.touch())  # it is slow
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS, 5))
    factors = rng.normal(x, 0.1) * ((rng.random(x.shape) < 0.8) | (np.arange(ROWS) < 5)[:, None])
    y = rng.normal(factors @ rng.normal(size=(5, 12)), 0.2)
    y[rng.random(y.shape) < 0.03] = np.nan
    return pd.DataFrame(x).add_prefix("x"), pd.DataFrame(y, columns=TARGETS)


def likeliest():
    return pd.read_csv("out/matches.csv").drop_duplicates("output").sort_values("output")["input"].to_numpy()


@pytest.mark.parametrize("flags", ["", "--gates constant --mismatch-rate 0.05"])
def test_two_files_with_uneven_plates(flags, tables, device):
    (inputs, outputs), owners = tables, np.random.default_rng(1).permutation(ROWS)
    plates = np.repeat(np.arange(50), [1, 2, 3, 4, 10] * 10)
    inputs.assign(plate=plates).to_csv("in.csv", index=False)
    outputs.assign(plate=plates).iloc[owners].to_csv("out.csv", index=False)
    assert main(f"fit in.csv out.csv --by plate {FIT} --draws 20 --warmup 42 {flags} --device {device}".split()) == 0
    assert (likeliest() == owners).mean() > 0.9
    result = ps.load("out/fit.nc")
    assert "ess" in [finding.code for finding in result.diagnose()]
    assert result.loadings().gate.any() == ("constant" not in flags) and np.isfinite(result.impute()).all()
    found = result.factors()
    table = pd.read_csv("out/factors.csv").query("quantity == 'loading'")
    assert list(table["column"][: len(TARGETS)]) == TARGETS
    np.testing.assert_allclose(table["upper"], found["loading_upper"].data.ravel())
    np.testing.assert_allclose(pd.read_csv("out/factor_scores.csv")["chance"], found["chance"].data.ravel())
    assert main(["predict", "out", "in.csv", "--out", "predicted.csv"]) == 0
    predicted = pd.read_csv("predicted.csv")[TARGETS]
    np.testing.assert_allclose(predicted, result.predict(inputs))
    assert ((predicted - outputs) ** 2).mean().sum() < 0.3 * outputs.var().sum()


@pytest.mark.parametrize("flags", ["--gates constant", "--mismatch-rate 0.02"])
def test_one_file_with_swapped_samples(flags, tables, device):
    (inputs, outputs), owners = tables, np.r_[1, 2, 0, 4, 3, 5:ROWS]
    inputs.join(outputs.iloc[owners].reset_index(drop=True)).to_csv("linked.csv", index=False)
    assert main(f"fit linked.csv --linked {FIT} --draws 30 --warmup 70 {flags} --device {device}".split()) == 0
    wrong = likeliest() != owners
    assert wrong[:5].sum() <= 1 and wrong[5:].sum() <= 2
