"""SVI for the gated model, against MCMC."""

import numpy as np
from factor_fits import fit
from scipy import special

import pyro_shuffle as ps


def test_a_guide_that_starts_from_few_rows_reaches_the_posterior_of_all(device, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1200, 4))
    on = rng.random((1200, 2)) < special.expit([1.5, 4] * x[:, :2] - [0, 2])
    y = rng.normal(on * rng.normal(2 + x[:, 2:], 0.5) @ rng.normal(size=(2, 8)), 0.5)
    y[rng.random(y.shape) < 0.01] = np.nan
    model, data = ps.NCFR(ps.IBP(max_factors=2)), ps.Data.paired(x, y)
    exact = fit(model, data, ps.MCMC(100, 42, 2, thin=1), device)
    # The start is then about three posterior deviations away, so the gradients must do the work.
    monkeypatch.setattr("pyro_shuffle.ncfr.svi.START_ROWS", 150)
    monkeypatch.setattr("pyro_shuffle.ncfr.svi._START_SWEEPS", 62)
    guided = fit(model, data, ps.SVI(steps=300, batch_size=400, draws=200), device)

    found, expected = (result.factors() for result in (guided, exact))
    for name in ("gate", "slope", "loading"):
        sd = (expected[f"{name}_upper"] - expected[f"{name}_lower"]) / 3.29
        errors = (found[name] - expected[name]) / sd
        assert float(np.sqrt(np.square(errors).mean())) < 0.8, name
    widths = [part["gate_upper"] - part["gate_lower"] for part in (found, expected)]
    assert 0.6 < float((widths[0] / widths[1]).median()) < 1.3
    assert abs(found["chance"] - expected["chance"]).mean() < 0.01
    sd = exact.predict_draws(x[:100], 200, noise=False).std(0)
    assert np.sqrt(np.square((guided.predict(x[:100]) - exact.predict(x[:100])) / sd).mean()) < 0.8
    np.testing.assert_allclose(guided.impute(), exact.impute(), atol=0.5)
