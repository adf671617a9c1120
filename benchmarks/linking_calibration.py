"""Simulation-based calibration of the linking model's compiled sampler.

    python benchmarks/linking_calibration.py

Each run draws the sites from their priors, simulates the outputs' normal scores from the Pyro program, and starts a
chain elsewhere. The truth's ranks among its draws are uniform if the sampler is right, and mixes.

That holds for the scores themselves, which the sampler is given here with some ranges of them tied. A fit has only the
outputs' ranks. So each run is repeated on those, to see whether the pairs' probabilities are still calibrated.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from calibration import binned, largest_gap
from journal import Journal, markdown, options
from scipy import stats

import pyro_shuffle as ps
from pyro_shuffle.distributions.mismatch import Mismatched, of_true_pairs
from pyro_shuffle.distributions.ranked import Levels
from pyro_shuffle.infer.mcmc.kernels.fused_linking import FusedLinking
from pyro_shuffle.program.density import Density
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.points import over_points
from pyro_shuffle.program.validation import checked_target

DESIGNS = ("whole groups", "partial overlap", "wrong links", "binary")
DRAWS = 39
_END = 30.0  # stands for an infinite score
_TIED = [(-_END, -0.9), (0.2, 0.7), (3.0, _END)]
_BINARY = [(-_END, 0.3), (0.3, _END)]
_SCORES = torch.linspace(-4.0, 4.0, 80_000, dtype=torch.float64)
_THIN = 60
_PAIR_DRAWS = 200
_BINS = [0.0, 0.05, 0.2, 0.4, 0.6, 0.8, 0.95, 1.0001]


def example(design: str, groups: int, size: int) -> ps.Data:
    """Data with every kind of term. Only the inputs, the groups and the places of missing outputs are simulated on."""
    random = np.random.default_rng(0)
    site = np.repeat(np.arange(groups), size)
    rows = len(site)
    place = np.arange(rows) % size
    table = pd.DataFrame({"site": site + 0.5, "a": random.normal(site * 3 / groups), "b": random.normal(size=rows)})
    y = np.arange(rows) % 2 if design == "binary" else random.normal(size=rows)
    if design == "wrong links":
        table = table.assign(y=y, sure=place == 0, quality=random.normal(size=rows))
        return ps.Data.from_linked(table, "y", ["a", "b"], by="site", certain="sure", scores="quality")
    answers = table[["site"]].assign(y=y)
    if design == "partial overlap":  # some groups lack an input, some an output, and the first has no input at all
        table = table[((site % 3 != 0) | (place != 0)) & (site > 0)]
        answers = answers[(site % 3 != 1) | (place != 0)]
    overlap = "partial" if design == "partial overlap" else "full"
    return ps.Data.from_tables(table, answers, by="site", target="y", features=["a", "b"], overlap=overlap)


class Truth(NamedTuple):
    """One draw of the model's whole story."""

    point: torch.Tensor
    holder: np.ndarray  # the input at each of the outputs' positions
    scores: np.ndarray  # by position
    is_false: np.ndarray  # by input


class Simulator:
    """Draws from the Pyro program, for the compiled sampler that a fit of `data` would use. Both are on the CPU."""

    def __init__(self, data: ps.Data, priors: dict | None = None) -> None:
        self.rows = data.rows.to(torch.device("cpu"))
        with isolated(self.rows, 0):
            self.target = checked_target(ps.LinkingModel(priors), self.rows)
            point = self.target.first_point(0.0)
            self.run = self.target.run(point)
            kernel = FusedLinking(Density(self.target), point)
        self.reader = kernel.reader
        self.sampler = kernel.sampler
        self.tied = _BINARY if of_true_pairs(self.run.fn).levels.is_boolean else _TIED

    def truths(self, count: int, random: np.random.Generator) -> list[Truth]:
        with isolated(self.rows, int(random.integers(2**31))):
            sites = [self.run.inverses[name](self.run.fns[name].sample((count,))) for name in self.target.sites]
            points = torch.cat([part.reshape(count, -1) for part in sites], 1)
            parts = list(over_points(self._outputs, points, len(self.rows)))
        scores, is_false = (torch.cat([part[name] for part in parts]).numpy() for name in ("scores", "is_false"))
        groups = self.rows.groups.of_input.numpy()
        holders = np.argsort(groups + random.random(scores.shape), 1)
        return list(map(Truth, points, holders, np.take_along_axis(scores, holders, 1), is_false))

    def _outputs(self, point: torch.Tensor) -> dict[str, torch.Tensor]:
        """By input. The outputs' values are replaced by a fine grid of scores, so that a draw is its own score."""
        mixture = self.target.run(point).fn
        fn = of_true_pairs(mixture)
        fn.levels = replace(fn.levels, values=_SCORES, cuts=(_SCORES[1:] + _SCORES[:-1]) / 2)
        chances = torch.zeros_like(fn.loc)
        if isinstance(mixture, Mismatched):
            chances = chances + mixture.logits.sigmoid() * self.rows.mismatch.doubtful
        is_false = (torch.rand_like(chances) < chances) | (torch.arange(len(self.rows)) >= self.rows.num_inputs)
        return {"scores": torch.where(is_false, fn.sample_background(), fn.sample()), "is_false": is_false}

    def observe(self, scores: np.ndarray) -> None:
        """Give the sampler these scores, each known only by its range if it lies in a tied one."""
        outputs = self.sampler.outputs
        outputs.lower[:] = outputs.upper[:] = scores * outputs.seen
        for lower, upper in self.tied:
            inside = outputs.seen & (lower < scores) & (scores <= upper)
            outputs.lower[inside] = lower
            outputs.upper[inside] = upper

    def observe_ranks(self, scores: np.ndarray) -> None:
        """Give the sampler what a fit would make of outputs with these scores."""
        self.observe(scores)
        outputs = self.sampler.outputs
        y = torch.from_numpy(outputs.lower[outputs.seen])
        levels = Levels.of(y)
        outputs.lower[outputs.seen] = levels.lower[levels.index(y)].numpy()
        outputs.upper[outputs.seen] = levels.upper[levels.index(y)].numpy()

    def chain(self, start: Truth):
        """A chain's vector, as a batch of one, and the sampler's view of it."""
        vectors = self.reader.vectors(start.point[None])
        return vectors, self.reader.values(vectors[0], start.holder.copy())

    def log_likelihood(self, values) -> float:
        return float(self.sampler.score(values)[0].sum())


def trial(simulator: Simulator, seed: int, thin: int = _THIN) -> dict:
    random = np.random.default_rng(seed)
    truth, start = simulator.truths(2, random)
    return {"ranks": _ranks(simulator, truth, start, thin, random), "bins": _bins(simulator, truth, start, random)}


def _ranks(simulator: Simulator, truth: Truth, start: Truth, thin: int, random: np.random.Generator) -> dict:
    """The truth's rank among the draws, for each site's first entry and for the log-likelihood."""
    simulator.observe(truth.scores)
    true_log_likelihood = simulator.log_likelihood(simulator.chain(truth)[1])
    vectors, values = simulator.chain(start)
    simulator.sampler.start(values, random)
    simulator.sampler.run(values, 10 * thin, random)
    below = np.zeros(len(truth.point) + 1, int)
    for _ in range(DRAWS):
        simulator.sampler.run(values, thin, random)
        below[:-1] += (simulator.reader.points(vectors)[0] < truth.point).numpy()
        below[-1] += simulator.log_likelihood(values) < true_log_likelihood
    target = simulator.target
    return {name: int(below[target.indices([name])[0]]) for name in target.sites} | {"log-likelihood": int(below[-1])}


def _bins(simulator: Simulator, truth: Truth, start: Truth, random: np.random.Generator) -> list:
    """For each bin of stated probability, given ranks alone: the pairs, their stated sum, and the true ones."""
    simulator.observe_ranks(truth.scores)
    sampler = simulator.sampler
    values = simulator.chain(start)[1]
    sampler.start(values, random)
    sampler.run(values, 300, random)
    positions = np.arange(len(truth.holder))
    stated = np.zeros((len(positions), len(positions)))  # positions by inputs
    for _ in range(_PAIR_DRAWS):
        sampler.run(values, 5, random)
        stated[positions, values.holder] += sampler.score(values)[1][values.holder] / _PAIR_DRAWS
    is_true = (truth.holder[:, None] == positions) & ~truth.is_false

    rows = simulator.rows
    is_open = (rows.groups.of_position[:, None] == rows.groups.of_input).numpy()
    is_open &= sampler.outputs.seen[:, None] & sampler.inputs.real
    if rows.is_linked:
        is_open &= sampler.inputs.doubtful
    return binned(stated[is_open], is_true[is_open], _BINS)


def least_p_value(ranks: pd.DataFrame) -> float:
    """That of a chi-squared test of each column's uniformity, times their number."""
    p_values = [stats.chisquare(np.bincount(rank // 4, minlength=10)).pvalue for _, rank in ranks.items()]
    return min(min(p_values) * len(p_values), 1.0)


def main() -> None:
    arguments = options(__doc__.splitlines()[0], data=False).parse_args()
    journal = Journal("linking_calibration", arguments)
    runs = 8 if arguments.quick else 300
    lines = []
    for design in DESIGNS[:1] if arguments.quick else DESIGNS:
        simulator = Simulator(example(design, 16, 5))
        records = [journal.run(partial(trial, simulator, seed), design=design, seed=seed) for seed in range(runs)]
        ranks = pd.DataFrame([record["ranks"] for record in records])
        inside = ((ranks >= 2) & (ranks <= DRAWS - 2)).to_numpy().mean()
        gap = largest_gap(records)
        lines.append([design, runs, ranks.shape[1], f"{least_p_value(ranks):.2f}", f"{inside:.3f}", f"{gap:.3f}"])
    columns = [
        "Design",
        "Data sets",
        "Quantities",
        "Uniform ranks, p",
        "90% coverage",
        "Largest gap in a pair's chance",
    ]
    print(markdown(pd.DataFrame(lines, columns=columns)))


if __name__ == "__main__":
    main()
