"""Short fits of factor models, and their kernel on its own."""

from dataclasses import fields, replace
from types import SimpleNamespace
from unittest import mock

import reference
import torch

import pyro_shuffle as ps
from pyro_shuffle.kernels import Density, Factors, State
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.program.target import Target


def fit(model, data, method, device, seed=0):
    """One that leaves its checks until `diagnose` is called, since they can cost more than short chains do."""
    with mock.patch.object(ps.Result, "diagnose", lambda result: []):
        return reference.fit(model, data, method, device, seed)


def target_of(model, rows):
    """For a model that other tests fit, so that it need not be checked again."""
    target = Target.unchecked(model, rows)
    return replace(target, per_row={name: 0 for name in ("factors", "phantom", "log_rates") if name in target.sites})


class OwnOutputs(Factors):
    """The kernel, for outputs (chain, q, N) that differ between chains, and so from the model's."""

    def _check(self, before, after):
        pass


def start_at(kernel, model, rows, draws):
    """Set up the kernel, past its warm-up. Gives a state with a chain at each of `Problem.draw`'s draws."""
    target = target_of(model, rows)
    state = State(target.first_point(0.0).repeat(len(draws.alpha), 1), torch.as_tensor(draws.matching))
    kernel.setup(Density(target), state, 5)
    kernel.kernel_state.calls = 5
    first = Parameters(**{field.name: torch.as_tensor(getattr(draws, field.name)) for field in fields(Parameters)})
    reader = kernel._model
    point = reader.points.write(state.point, first, target.sites.keys() - reader.noise_sites)
    point[:, target.indices(["mismatch_rate"])] = torch.as_tensor(draws.mismatch_rate).logit()[:, None]
    return State(point, state.matching)


def draws_at(kernel, state):
    """The other way."""
    reader = kernel._model
    rate = state.point[:, reader.target.indices(["mismatch_rate"])].sigmoid().sum(1)
    values = vars(reader.points.read(state.point)) | {"matching": state.matching, "mismatch_rate": rate}
    return SimpleNamespace(**{name: reference.array(value) for name, value in values.items()})
