"""Do default fits of textbook models agree with NumPyro's NUTS, paired and shuffled, and how long do they take?"""

import importlib
import multiprocessing
import os
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import torch
from journal import Journal, markdown, options
from posterior_models import CASES, Library, Model, Table
from scipy import stats

import pyro_shuffle as ps
from pyro_shuffle.infer.mcmc.convergence import rhat_and_ess

Draws = dict[str, np.ndarray]  # (chain, draw, ...)

SHARES = np.array([0.1, 0.5, 0.9])
FALSE_ALARM = 0.002  # the chance that two right samplers are said to disagree on one fit


def table_of(case: str, shuffled: bool, seed: int) -> Table:
    rng = np.random.default_rng(seed)
    table = CASES[case].simulate(rng)
    size = table.group_size if shuffled else 1
    return table._replace(y=rng.permuted(table.y.reshape(-1, size), axis=1).ravel(), group_size=size)


def by_this_package(model: Model, table: Table, seed: int, device: str, kernel: str | None) -> tuple[Draws, dict]:
    library = Library(pyro, pyro.distributions, torch)

    def program(data: ps.Data) -> None:
        ps.shuffled("y", model(library, data.x, data.extras.get("level")), data)

    extras = {} if table.level is None else {"level": table.level}
    data = ps.Data(table.x, table.y, np.arange(len(table.y)) // table.group_size, extras=extras)
    kernels = None
    if kernel is not None:
        kernels = [getattr(ps.kernels, kernel)(), *[ps.kernels.ExactMatchings()] * (table.group_size > 1)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        result = ps.fit(program, data, ps.MCMC(kernels=kernels), seed=seed, device=device, progress=False)
    codes = [finding.code for finding in result.diagnose()]
    divergent = int(np.sum(result.history.get("divergent", 0)))
    return dict(result.posterior), {"codes": codes, "divergent": divergent, "plan": str(result.plan)}


def by_numpyro(model: Model, table: Table, seed: int) -> tuple[Draws, dict]:
    """One long chain, which is its quickest way to 4,000 draws, on the model with the matchings summed out."""
    import jax
    import numpyro
    from peers import by_enumeration

    numpyro.enable_x64()
    library = Library(numpyro, numpyro.distributions, jax.numpy)
    size = table.group_size
    offered = table.y.reshape(-1, size).T.repeat(size, 1)  # (K, N): the outputs of each input's group

    def program() -> None:
        scores = model(library, table.x, table.level).log_prob(offered)
        if size > 1:
            scores = by_enumeration(scores.reshape(size, -1, size).swapaxes(1, 2))
        numpyro.factor("y", scores.sum())

    kernel = numpyro.infer.NUTS(program, init_strategy=numpyro.infer.init_to_median)
    sampler = numpyro.infer.MCMC(kernel, num_warmup=1000, num_samples=4000, progress_bar=False)
    sampler.run(jax.random.key(seed))
    draws = {name: np.asarray(value) for name, value in sampler.get_samples(group_by_chain=True).items()}
    divergent = int(sampler.get_extra_fields()["diverging"].sum())
    return {name: value for name, value in draws.items() if name[0] != "_"}, {"divergent": divergent}


def _timed(fit: Callable[[], tuple[Draws, dict]], path: Path, device: str) -> dict:
    start = Journal.clock(device)
    draws, record = fit()
    seconds = Journal.clock(device) - start
    np.savez(path, **draws)
    return record | {"fit seconds": seconds, "draws": path.name}


def afresh(fit: Callable[[], tuple[Draws, dict]], path: Path, device: str) -> dict:
    """Fit in a process of its own, which has the imports but nothing compiled. The draws go to `path`."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(_timed, (fit, path, device))


def columns(draws: Draws, names: list[str]) -> np.ndarray:
    return np.concatenate([draws[name].reshape(*draws[name].shape[:2], -1) for name in names], 2)


def least_ess(draws: Draws) -> float:
    return float(np.nanmin(rhat_and_ess(columns(draws, list(draws)))[1]))


def disagreement(draws: Draws, reference: Draws) -> tuple[float, float]:
    """The largest gap, in standard errors, between the shares of draws below the same values; and the gap allowed.

    Those values are each number's quantiles in both sets of draws together, so heavy tails do no harm.
    """
    names = [name for name in reference if name in draws]
    both = [columns(side, names) for side in (draws, reference)]
    varies = np.ptp(both[1], axis=(0, 1)) > 1e-9
    both = [side[..., varies] for side in both]
    cuts = np.quantile(np.concatenate([side.reshape(-1, side.shape[2]) for side in both]), SHARES, axis=0)
    below = [(side[:, :, None] < cuts).reshape(*side.shape[:2], -1) for side in both]
    sizes = [np.nan_to_num(rhat_and_ess(side)[1], nan=side[..., 0].size) for side in below]
    variances = (SHARES * (1 - SHARES)).repeat(cuts.shape[1]) * (1 / sizes[0] + 1 / sizes[1])
    gaps = abs(below[0].mean((0, 1)) - below[1].mean((0, 1))) / np.sqrt(variances)
    return float(gaps.max()), float(stats.norm.isf(FALSE_ALARM / 2 / gaps.size))


def row(folder: Path, own: dict, peer: dict, reference: dict) -> dict:
    own_draws, peer_draws, right_draws = (dict(np.load(folder / run["draws"])) for run in (own, peer, reference))
    gap, allowed = disagreement(own_draws, right_draws)
    own_ess = least_ess({name: own_draws[name] for name in peer_draws})
    peer_ess = least_ess(peer_draws)
    return {
        "Model": own["key"]["case"],
        "Rows": own["key"]["rows"],
        "Agrees": f"{'yes' if gap < allowed else 'no'} ({gap:.1f})",
        "Findings": ", ".join(own["codes"]),
        "Divergent": f"{own['divergent']} / {peer['divergent']}",
        "Seconds": f"{own['fit seconds']:.1f} / {peer['fit seconds']:.1f}",
        "Least ESS": f"{own_ess:,.0f} / {peer_ess:,.0f}",
        "Time for one ESS": f"{own['fit seconds'] / own_ess / (peer['fit seconds'] / peer_ess):.2f}",
    }


def main() -> None:
    parser = options(__doc__, data=False)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rows", nargs="+", choices=["paired", "shuffled"], default=["paired", "shuffled"])
    parser.add_argument("--seed", type=int, default=0, help="of the data and of both samplers")
    parser.add_argument("--kernel", choices=["HMC", "NUTS"], help="in place of the default")
    parser.add_argument("--peer-only", action="store_true", help="only make NumPyro's runs")
    arguments = parser.parse_args()
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    for module in ("peers", "pyro_shuffle.fitting", "pyro_shuffle.kernels", "numba"):  # imports are not timed
        importlib.import_module(module)
    own_runs = Journal(f"posteriors-{arguments.kernel or 'default'}", arguments)
    peer_runs = Journal("posteriors-numpyro", arguments)
    seed = arguments.seed

    def run(journal: Journal, case: str, rows: str) -> dict:
        table = table_of(case, rows == "shuffled", seed)
        device = "cpu" if journal is peer_runs else arguments.device
        if journal is peer_runs:
            fit = partial(by_numpyro, CASES[case].folded or CASES[case].model, table, seed)
        else:
            fit = partial(by_this_package, CASES[case].model, table, seed, device, arguments.kernel)
        path = Path(f"{journal.stem}-{case}-{rows}-{seed}.npz")
        return journal.run(partial(afresh, fit, path, device), case=case, rows=rows, seed=seed)

    lines = []
    for case, rows in product(arguments.cases[: 1 if arguments.quick else None], arguments.rows):
        peer = run(peer_runs, case, rows)
        reference = run(peer_runs, CASES[case].reference or case, rows)
        if not arguments.peer_only:
            lines.append(row(arguments.out, run(own_runs, case, rows), peer, reference))
    print(markdown(pd.DataFrame(lines)))


if __name__ == "__main__":
    main()
