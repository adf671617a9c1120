"""Time `Matching`'s log permanent with marginals against Pyro's `OneOneMatching`, and on a GPU against the CPU."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial

import pandas as pd
import torch
from journal import Journal, markdown, options
from pyro.distributions import OneOneMatching
from torch import Tensor

import pyro_shuffle as ps
from pyro_shuffle.ops import _subsets_torch
from pyro_shuffle.ops._backends import accelerated

Solver = Callable[[Tensor], tuple[Tensor, Tensor]]
FIRST_CALL = """
import sys, time, torch, pyro_shuffle as ps
logits = torch.zeros(8, 8, device=sys.argv[1])
clock = time.process_time if sys.argv[1] == "cpu" else time.perf_counter
start = clock()
ps.distributions.Matching(logits).marginals.cpu()
print(clock() - start)
"""


class Remembering(OneOneMatching):
    """Pyro lists all K! orderings for every group, which is most of its time. This keeps the list."""

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return orderings(self.num_nodes)


@cache
def orderings(size: int) -> Tensor:
    return OneOneMatching(torch.zeros(size, size)).enumerate_support()


def simulate(groups: int, size: int, spread: float = 1.0, noise: float = 0.5) -> Tensor:
    """Normal log likelihoods of outputs around predictions that are `spread` times the true means."""
    means, errors = torch.randn(2, groups, size, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return -0.5 * ((spread * means[:, :, None] - (means + noise * errors)[:, None]) / noise) ** 2


def ours(logits: Tensor) -> tuple[Tensor, Tensor]:
    matching = ps.distributions.Matching(logits)
    return matching.log_partition_function, matching.marginals


def peer(kind: type, logits: Tensor) -> tuple[Tensor, Tensor]:
    """It has no batch shape and no marginals: one sum for each group, and one backward pass for them all."""
    logits = logits.clone().requires_grad_()
    log_z = torch.stack([kind(group, validate_args=False).log_partition_function for group in logits])
    return log_z.detach(), torch.autograd.grad(log_z.sum(), logits)[0]


def timed(solve: Solver, logits: Tensor) -> tuple[float, list[Tensor]]:
    """Microseconds a group, as the best of four calls, and the answers."""
    times = []
    for _ in range(4):
        start = Journal.clock(logits.device.type)
        answers = solve(logits)
        if logits.is_cuda:
            torch.cuda.synchronize(logits.device)
        times.append(Journal.clock(logits.device.type) - start)
    return 1e6 * min(times) / len(logits), [answer.cpu() for answer in answers]


def compare(logits: Tensor, other: Solver, other_logits: Tensor) -> dict:
    (time, found), (other_time, expected) = timed(ours, logits), timed(other, other_logits)
    difference = max(float((x[: len(y)] - y).abs().max()) for x, y in zip(found, expected, strict=True))
    if not difference < 1e-7:
        raise SystemExit(f"The answers differ by {difference}.")
    return {
        "Ours, µs a group": f"{time:,.3f}",
        "Theirs": f"{other_time:,.3f}",
        "Ratio": f"{other_time / time:,.1f}",
        "Largest difference": f"{difference:.0e}",
    }


def first_calls(device: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"NUMBA_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
        cold, warm = (float(subprocess.check_output([sys.executable, "-c", FIRST_CALL, device], env=env)) for _ in "12")
    return f"The first call in a process takes {cold:.1f} s, or {warm:.1f} s once the compiler's cache is filled."


def main() -> None:
    arguments = options(__doc__, data=False).parse_args()
    torch.set_num_threads(1)
    device = torch.empty(0, device=arguments.device).device
    groups, few = (1000, 1) if arguments.quick else (20_000, 5)
    rows = []
    if device.type == "cpu":
        # Under the poor fit, most groups need the slower rescaling that rules out underflow.
        for name, logits in ("K = 8", simulate(groups, 8)), ("K = 8, a poor fit", simulate(groups, 8, 3.0, 0.01)):
            for against, kind, count in ("", OneOneMatching, few), (", keeping its orderings", Remembering, 4 * few):
                row = compare(logits, partial(peer, kind), logits[:count])
                rows.append({"Work": name, "Against": f"OneOneMatching{against}"} | row)
    else:
        print(f"Matching runs {accelerated(device).__name__}. The CPU has one thread.")
        for size, count in (4, 12 * groups), (8, 6 * groups), (16, groups // 20):
            logits = simulate(count, size)
            there = logits.to(device)
            others = {"the CPU": (ours, logits), "plain torch": (_subsets_torch.log_permanent_and_marginals, there)}
            for against, other in others.items():
                rows.append({"Work": f"K = {size}, {count:,} groups", "Against": against} | compare(there, *other))
    print(markdown(pd.DataFrame(rows)))
    if not arguments.quick:
        print(first_calls(arguments.device))


if __name__ == "__main__":
    main()
