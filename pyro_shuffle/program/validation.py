"""Checks, made before a fit starts, that the model is one that `fit` treats correctly."""

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import constraints

from pyro_shuffle.data import convert
from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.errors import DataError
from pyro_shuffle.models.marginalize import SummedOutputs
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.program.handlers import Start
from pyro_shuffle.program.target import Run, Target

_PER_ROW = (
    "Compute each row from data.x and data.extras alone. A tensor of rows that the model closes over, a mean "
    "over data.x, a plate of fixed size over the rows, dropout and batch normalisation all break "
    "mini-batches and prediction. Pass per-row values through Data(..., extras=...)."
)
_SUPPORTS = {
    repr(constraints.nonnegative_integer): "whole numbers from 0",
    repr(constraints.boolean): "0 or 1",
    repr(constraints.positive): "above 0",
}


def check_model(target: Target) -> None:
    target, rows = target.sample()
    point, table = target.first_point(0.0), target.data._groups.any_matching[rows]
    run = target.run(point)
    if len(run.fn.batch_shape) > 1:
        raise ValueError(
            f"The distribution passed to shuffled has batch shape {tuple(run.fn.batch_shape)}, but there are "
            f"{len(target.data)} rows. Squeeze any dimension of size 1 from its parameters."
        )
    check_support(run, "y")
    _check_sites(target, point, run.name)
    _check_rows(target, general_point(target, table), table)


def general_point(target: Target, identity: Tensor) -> Tensor:
    """A random point at which the likelihood is moderate, so that no coincidence or overflow hides a fault."""
    for jitter in (0.3, 1e-2, 1e-4, 1e-6, 1e-9):
        point = target.first_point(jitter)
        if target.run(point).pairs(identity).nan_to_num(torch.inf, neginf=0.0).abs().median() < 1e3:
            break
    return point


def check_support(run: Run, argument: str) -> None:
    fn, data = cells(of_true_pairs(run.fn)), run.data
    assert data._outputs is not None
    support = fn.support
    data._check_word_targets(support is constraints.boolean)
    if constraints.is_dependent(support) or (constraints.is_dependent(type(fn).support) and _varies(support)):
        return  # whether an output is possible depends on its input, which the start finds out
    outside = ~support.check(data._outputs.values)
    if data._outputs.observed is not None:
        outside &= data._outputs.observed[:, 0] if fn.event_shape else data._outputs.observed
    if outside.any():
        value = data._outputs.values[outside][0].tolist()
        name = next(kind.__name__ for kind in type(fn).__mro__ if not kind.__name__.startswith("_"))
        allowed = _SUPPORTS.get(repr(support), f"in {support}")
        advice = f"{name} outputs must be {allowed}. Correct it, mark it as missing, or change likelihood."
        convert.refuse(outside, argument, data._y_labels, f"the impossible value {value}", advice)


def _varies(support: constraints.Constraint) -> bool:
    parts = vars(support).values()
    return any(isinstance(p, Tensor) or (isinstance(p, constraints.Constraint) and _varies(p)) for p in parts)


def _check_sites(target: Target, point: Tensor, name: str) -> None:
    """`fit` handles the two sites of `shuffled` itself, so a handler inside the model must not alter them."""
    outputs = target.data._outputs
    assert outputs is not None
    with target.substitute(point), poutine.block(hide=[name, matching_site(name)]), poutine.trace() as tracer:
        target.model(target.data)
    matching, observed = (tracer.trace.nodes.get(site) for site in (matching_site(name), name))
    summed = observed is not None and isinstance(observed["fn"], SummedOutputs)
    latent = summed or (matching is not None and not matching["is_observed"])
    if not latent or observed is None or observed["value"] is not outputs.values:
        raise ValueError(
            f"The model conditions or hides {matching_site(name)!r} or {name!r}, which fit would ignore. Put "
            "the outputs in ps.Data, and give rows whose partner is known a group of their own."
        )
    if observed["mask"] is not None or not isinstance(observed["scale"], int | float) or observed["scale"] != 1:
        raise ValueError("ps.shuffled cannot be scaled or masked. To leave an output out, make it NaN.")


def _check_rows(target: Target, point: Tensor, table: Tensor) -> None:
    """A subset of the rows must get the likelihood that it has in the whole. Also finds the values of rows."""
    data = target.data
    if len(data) < 2:
        return
    rows = torch.randperm(len(data), device=table.device)[: min(max(len(data) // 2 - 1, 2), len(data) - 1, 257)]
    whole, view = target.run(point), data._take(rows)
    try:
        for name, value in target.execute(Start(point, 0.0), view).values.items():
            sizes = zip(value.shape, whole.values[name].shape, strict=True)
            if dims := [dim for dim, (size, whole_size) in enumerate(sizes) if size != whole_size]:
                target.per_row[name] = dims[0]
        part = target.run_rows(point, rows)
        found = part.pairs(table[rows])
    except DataError:
        raise
    except (RuntimeError, ValueError, IndexError) as error:
        raise ValueError(f"The model fails on a subset of the rows. {_PER_ROW}") from error
    tolerance = torch.finfo(found.dtype).eps ** 0.35

    def close(a: Tensor, b: Tensor) -> bool:
        return a.shape == b.shape and torch.allclose(a, b, tolerance, tolerance, equal_nan=True)

    if not close(found, whole.pairs(table)[rows]):
        raise ValueError(f"A row's likelihood changes with the other rows that the model is given. {_PER_ROW}")
    for name, term in whole.terms.items():
        if not (name in target.per_row and name in target.sites) and not close(part.terms[name], term):
            raise ValueError(
                f"The model's other sites change with the rows that it is given, as {name!r} does. Make priors "
                "constants, not statistics of data.x, and observe per-row values only through ps.shuffled."
            )
    for name, value in whole.values.items():
        if name not in target.per_row and not close(part.values[name].double(), value.double()):
            target.over_rows.append(name)
