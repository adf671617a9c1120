"""Swaps for a model with a shuffled latent layer."""

from __future__ import annotations

from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Generator, Tensor

from pyro_shuffle.distributions.bounds import has_tensor_bounds
from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.infer.swaps import changed_share
from pyro_shuffle.matching.swaps import swap_in_torch
from pyro_shuffle.models.primitive import LatentRows, matching_site
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.swaps import swap_noise
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Run
from pyro_shuffle.program.validation import general_point

_ROUNDS = 4


def latent_site(run: Run) -> str | None:
    return next((name for name, fn in run.fns.items() if isinstance(fn, LatentRows)), None)


class _Reordered(Messenger):
    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self._rows = rows

    def _pyro_post_shuffled_latent(self, msg: dict[str, Any]) -> None:
        msg["value"] = tuple(part[self._rows] for part in msg["value"])


class CarriedSwaps(Kernel):
    """Metropolis swaps in which each output takes along its value of `ps.shuffled(..., latent=True)`.

    Per-row sites that are sampled after that one go too. Outputs pin those values down, so that swaps which left them
    beside the inputs would seldom be accepted.
    """

    kernel_state: None

    is_capturable = True

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        target = density.target
        run = target.run(state.point[0])
        if (first := latent_site(run)) is None:
            raise ValueError("CarriedSwaps needs a model that calls ps.shuffled(..., latent=True). Use Swaps.")
        names = list(target.sites)
        self._carried = [name for name in names[names.index(first) :] if name in target.per_row]
        for name in self._carried:
            support = run.fns[name].support
            by_row = run.terms[name].shape[:1] == (len(target.rows),)
            if target.per_row[name] or not by_row or (support is not None and has_tensor_bounds(support)):
                raise ValueError(
                    f"Swaps cannot carry the site {name!r}. Give it the rows as its first batch dimension, and a "
                    "support with constant bounds."
                )
        self._check_order()
        self.sites = (matching_site(run.name),)
        self._swap = density.compile(self._swap_once, (0, 0, None, 0))

    def _check_order(self) -> None:
        """`fit` leaves the rows in input order, which is right if all that follows the shuffle has come through it."""
        target = self.density.target
        table = target.rows.groups.any_matching
        point = general_point(target, table)
        rows = torch.randperm(len(table), device=table.device)
        rows = torch.empty_like(rows).scatter_(0, rows, rows.roll(1))  # one cycle, so that every row moves
        handler = target.substitute(point)
        for name in self._carried[1:]:
            handler.raws[name] = handler.raws[name][rows]
        with _Reordered(rows):
            moved = target.execute(handler, target.rows)
        still = target.run(point)
        tolerance = torch.finfo(point.dtype).eps ** 0.35
        compared = [(moved.terms[name], still.terms[name]) for name in self._carried[1:]]
        compared.append((moved.pairs.log_likelihood(table[rows]), still.pairs.log_likelihood(table)))
        if not all(torch.allclose(new, old[rows], tolerance, tolerance, equal_nan=True) for new, old in compared):
            raise ValueError(
                "After ps.shuffled(..., latent=True) the rows are in output order, but the model uses values that are "
                "still in input order, such as data.x or data.extras. Pass them through carry=[...]."
            )

    def _moved(self, point: Tensor, rows: Tensor) -> Tensor:
        """The point in which input k has the carried values of input `rows[k]`."""
        parts = self.density.target.split(point).items()
        return torch.cat([(part[rows] if name in self._carried else part).flatten() for name, part in parts])

    def _swap_once(self, point: Tensor, matching: Tensor, pairing: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        holders = invert(matching)

        def score(table: Tensor) -> Tensor:
            """Output j, with its carried values z, scores `log p(z | x_k) + score(k, j | z)` at input k.

            A swap only permutes the point's entries, so its acceptance ratio has no Jacobian.
            """
            run = self.density.target.run(self._moved(point, holders[table]))
            log_priors = (run.terms[name].reshape(len(table), -1).sum(1) for name in self._carried)
            return sum(log_priors, run.pairs(table))

        moved = swap_in_torch(score, self.density.groups, matching, pairing, uniforms)
        return self._moved(point, holders[moved]), moved

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        pairing, uniforms = swap_noise(self.density.groups, len(state.point), _ROUNDS, state.point.dtype, generator)
        moved = State(*self._swap(state.point, state.matching, pairing, uniforms))
        return moved, {"carried": changed_share(state.matching, moved.matching)}

    def plan_steps(self) -> list[Step]:
        update = f"Metropolis swaps that carry {', '.join(self._carried)} along, kept by input row"
        return [Step(self.sites, update, True)]
