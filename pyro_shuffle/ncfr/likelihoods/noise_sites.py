"""Updates of `sigma`, `df` and `dispersion`, under any priors. Given the predictors, the columns are independent."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.distributions.mixed import NOISE_SITES
from pyro_shuffle.ncfr.likelihoods.cells import Block, Cells
from pyro_shuffle.ops.lattice import lattice_draw
from pyro_shuffle.ops.noise import accepted, normal, uniform

_TRIES = 2  # of a random walk, in each sweep
_FINEST = {"sigma": 1.5, "dispersion": 3.0, "df": 6.0}  # over √N: the shortest steps of the sites' logarithms


def draw_sigma(cells: Cells, block: Block, squares: Tensor, generator: Generator) -> None:
    """σ from `prior(σ) σ^−n exp(−S / 2σ²)`, where S adds up the `squares` (B, N, m) of the n observed cells.

    The draws can press against a floor, so they move by the logarithm of their height above it.
    """
    model = cells.model
    if "sigma" not in model.noise_sites:
        return
    sigma = cells.sites["sigma"]
    entries = cells.columns.entries(NOISE_SITES["sigma"], block.likelihood)
    totals = torch.zeros_like(sigma).index_copy_(1, entries, block.masked(squares).sum(1))
    counts = torch.zeros_like(sigma).index_copy_(1, entries, block.counts())
    floor = model.floor("sigma")

    def log_density(log_height: Tensor) -> Tensor:
        log_sigma = (floor + log_height.exp()).log()
        log_prior = model.log_prior("sigma", log_sigma) + log_height - log_sigma
        return log_prior - counts * log_sigma - totals * (-2 * log_sigma).exp() / 2

    log_height = (sigma - floor).clamp(min=1e-300).log()
    drawn = floor + lattice_draw(log_density, log_height, (2 * model.num_rows) ** -0.5, generator).exp()
    cells.sites["sigma"] = sigma.index_copy(1, entries, drawn[:, entries])
    block.noise = cells.noise(block.likelihood, cells.sites)


def walk(cells: Cells, block: Block, name: str, generator: Generator) -> None:
    """Random-walk Metropolis steps of a site's logarithm. Any log rates keep their offsets over σ.

    A step of `df` also adds `1 / df − 1 / df'` to log σ, which about keeps the fit, and whose Jacobian is 1.
    """
    if name not in cells.model.noise_sites:
        return
    entries = {site: cells.columns.entries(among, block.likelihood) for site, among in NOISE_SITES.items()}
    finest = min(_FINEST[name] / cells.model.num_rows**0.5, 0.5)
    current = block.log_prob().sum(1)
    for _ in range(_TRIES):
        steps = {name: 1.5 * normal(current, generator) * finest ** uniform(current, generator)}
        if name == "df" and "sigma" in cells.model.noise_sites:
            steps["sigma"] = -torch.expm1(-steps["df"]) / cells.sites["df"]

        proposed = _stepped(cells, entries, steps)
        log_likelihood = block.with_noise(cells.noise(block.likelihood, proposed)).log_prob().sum(1)
        log_prior = sum(cells.log_prior_ratio(site, proposed[site])[:, entries[site]] for site in steps)
        accept = accepted(log_likelihood - current + log_prior, generator)

        current = torch.where(accept, log_likelihood, current)
        cells.sites = _stepped(cells, entries, {site: torch.where(accept, step, 0.0) for site, step in steps.items()})
        moved = block.with_noise(cells.noise(block.likelihood, cells.sites))
        block.noise = moved.noise
        block.offsets = moved.offsets


def _stepped(cells: Cells, entries: dict[str, Tensor], steps: dict[str, Tensor]) -> dict[str, Tensor]:
    sites = dict(cells.sites)
    for name, step in steps.items():
        sites[name] = sites[name].index_copy(1, entries[name], sites[name][:, entries[name]] * step.exp())
    return sites
