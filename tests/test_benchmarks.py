"""The benchmarks' machinery, on simulated files, and a quick simulation-based calibration."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
from scipy import stats

import pyro_shuffle as ps


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")


def test_a_journal_resumes_after_a_kill(tmp_path):
    from journal import Journal

    arguments = argparse.Namespace(out=tmp_path, quick=False, device="cpu")
    first = Journal("runs", arguments)
    first.run(lambda: {"value": 1}, seed=0)
    with first.path.open("a") as file:
        file.write('{"key": {"seed": 1}, "val')

    second = Journal("runs", arguments)
    assert second.run(lambda: pytest.fail("a finished run was repeated"), seed=0)["value"] == 1
    second.run(lambda: {"value": 2}, seed=1)
    assert Journal("runs", arguments).frame()["value"].tolist() == [1, 2]


def test_the_quick_table_recovers_a_linear_relation(tmp_path, monkeypatch, capsys):
    import table6

    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(150, 2)), columns=["horsepower", "weight"])
    frame.assign(mpg=rng.normal(3 * frame["horsepower"])).to_csv(tmp_path / "auto_mpg.csv", index=False)
    options = ["--data", str(tmp_path), "--out", str(tmp_path), "--quick", "--methods", "LR", "DR", "SLR"]
    monkeypatch.setattr(sys, "argv", ["table6", *options])
    table6.main()

    assert "| MPG-1D | 4 |" in capsys.readouterr().out
    errors = np.concatenate(pd.read_json(tmp_path / "table6-quick-cpu.jsonl", lines=True)["errors"])
    assert len(errors) == 6 and errors.max() < 2.5  # the noise is 1, and the outputs' variance 10


def test_the_quick_records_benchmark_finds_the_slope_among_false_pairs(tmp_path, monkeypatch, capsys):
    import records

    monkeypatch.setattr(sys, "argv", ["records", "--out", str(tmp_path), "--quick"])
    records.main()
    assert "| 0.1 | partial |" in capsys.readouterr().out
    runs = pd.read_json(tmp_path / "records-quick-cpu.jsonl", lines=True)
    assert len(runs) == 2 and all(abs(mean[0] - 1) < 0.15 for mean in runs["mean"])
    assert runs["least squares"].iloc[1] < 0.87


def calibration_p(count, device):
    """A test that the truth's places among the draws, one parameter of each data set, are uniform."""
    import calibration

    method = ps.MCMC(draws=40, warmup=40, chains=4, thin=1)
    trials = [calibration.trial(calibration.LIKELIHOODS[i % 3], "4", i, str(device), method) for i in range(count)]
    distances = [abs(2 * trial["places"][0] - 1) for trial in trials]
    return stats.kstest(distances, "uniform").pvalue


def test_the_posterior_is_calibrated(device):
    assert calibration_p(30, device) > 0.005


def test_calibration_catches_a_wrong_prior(device, monkeypatch):
    model = ps.ShuffledRegression

    def planted(likelihood, priors):
        return model(likelihood=likelihood, priors=priors | {"coef": dist.Normal(0.0, 0.05)})

    monkeypatch.setattr(ps, "ShuffledRegression", planted)
    assert calibration_p(9, device) < 0.005
