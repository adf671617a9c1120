"""Time whole fits and permanents on a device. On a GPU, the same work is timed on that machine's CPU as well."""

import time
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import torch
from journal import markdown, options

import pyro_shuffle as ps


def simulate(rows: int, size: int = 8) -> ps.Data:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 5))
    signal = x @ np.linspace(1, -0.5, 5)
    y = 1 + signal + rng.normal(size=rows) * signal.std() / 2
    return ps.Data(x, rng.permuted(y.reshape(-1, size), axis=1).ravel(), np.arange(rows) // size)


def fit(regressor: str, data: ps.Data, method: object, device: str) -> str:
    result = ps.fit(ps.ShuffledRegression(regressor), data, method, 0, device, progress=False)
    if isinstance(method, ps.MCMC) and regressor == "linear":
        summary = result.summary()
        return f"ESS {summary['ess'].min():.0f}, R-hat {summary['r_hat'].max():.3f}"
    return f"sigma {result.posterior['sigma'].mean():.3f}"


def permanents(count: int, size: int, device: str) -> str:
    logits = torch.randn(count, size, size, generator=torch.Generator().manual_seed(0)).double().to(device)
    return f"mean largest marginal {float(ps.distributions.Matching(logits).marginals.amax(-1).mean()):.4f}"


def timed(work: Callable[[str], str], device: str) -> tuple[float, str]:
    start = time.perf_counter()
    answer = work(device)
    return time.perf_counter() - start, answer


def main() -> None:
    arguments = options(__doc__, data=False).parse_args()
    warnings.simplefilter("ignore", ps.FitWarning)
    large, small = (2000, 200) if arguments.quick else (200_000, 2000)
    short = ps.MCMC(draws=50, warmup=50, thin=1)
    works = {
        f"MCMC(), linear, {small:,} rows": partial(fit, "linear", simulate(small), ps.MCMC()),
        f"MCMC(50, 50), linear, {large:,} rows": partial(fit, "linear", simulate(large), short),
        f"SSEM(), network, {large:,} rows": partial(fit, "mlp", simulate(large), ps.SSEM()),
        f"Matching marginals, {large:,} groups of 8": partial(permanents, large, 8),
        f"Matching marginals, {small:,} groups of 16": partial(permanents, small, 16),
    }
    devices = dict.fromkeys(["cpu", arguments.device])
    for device in devices:  # imports, and numba's compilation or its cache
        fit("linear", simulate(64), short, device), permanents(2, 8, device)
    rows = []
    for name, work in works.items():
        times = {device: timed(work, device) for device in devices}
        row = {"Work": name} | {device: f"{seconds:.2f} s ({answer})" for device, (seconds, answer) in times.items()}
        rows.append(row | ({"Ratio": f"{times['cpu'][0] / times[arguments.device][0]:.1f}"} if len(times) > 1 else {}))
    print(markdown(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
