"""Checks, made before a fit starts, that the model is one that `fit` treats correctly."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from pyro import poutine
from pyro.distributions import MaskedDistribution
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Categorical, constraints

from pyro_shuffle.data import Data, convert
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.distributions.background import WithBackground
from pyro_shuffle.distributions.bounds import has_tensor_bounds
from pyro_shuffle.distributions.family import Allowed, FamilyDistribution
from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.errors import DataError
from pyro_shuffle.matching.sites import SummedOutputs
from pyro_shuffle.models.families.base import refuse_words
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.program.handlers import Start
from pyro_shuffle.program.isolation import forked_streams
from pyro_shuffle.program.target import Model, Run, Target
from pyro_shuffle.program.weights import check_weights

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


class _SizedByRows(ValueError):
    """A site that all rows share takes its size from the rows that the model is given."""


def checked_target(program: Model, rows: Rows) -> Target:
    """The model on these rows, or an error that says why `fit` could not treat it correctly."""
    target = Target.unchecked(program, rows)
    some, sampled = target.sample()
    point = some.first_point(0.0)
    table = rows.groups.any_matching[sampled]
    run = some.run(point)
    if len(run.fn.batch_shape) > 1:
        raise ValueError(
            f"The distribution passed to shuffled has batch shape {tuple(run.fn.batch_shape)}, but there are "
            f"{len(some.rows)} rows. Squeeze any dimension of size 1 from its parameters."
        )
    check_support(run, "y")
    _check_observed(run)
    _check_sites(some, point, run.name)
    per_row, over_rows = _check_rows(some, general_point(some, table), table)
    if target.weighs_pairs:
        check_weights(target, point)
    return replace(target, per_row=per_row, over_rows=over_rows)


def general_point(target: Target, identity: Tensor) -> Tensor:
    """A random point at which the likelihood is moderate, so that no coincidence or overflow hides a fault."""
    for jitter in (0.3, 1e-2, 1e-4, 1e-6, 1e-9):
        point = target.first_point(jitter)
        if target.run(point).pairs(identity).nan_to_num(torch.inf, neginf=0.0).abs().median() < 1e3:
            break
    return point


def check_support(run: Run, argument: str) -> None:
    fn = cells(of_true_pairs(run.fn))
    rows = run.rows
    assert rows.outputs is not None
    try:
        support = fn.support
    except NotImplementedError:  # a distribution need not declare one
        return
    if not isinstance(fn, FamilyDistribution | WithBackground | Categorical):  # which take codes, or have checked
        refuse_words(rows, most=2 if support is constraints.boolean else 0)
    if constraints.is_dependent(support) or (constraints.is_dependent(type(fn).support) and has_tensor_bounds(support)):
        return  # whether an output is possible depends on its input, which the start finds out
    outside = ~support.check(rows.outputs.values)
    if rows.outputs.observed is not None:
        outside &= rows.outputs.observed[:, 0] if fn.event_shape else rows.outputs.observed
    if outside.any():
        value = rows.outputs.values[outside][0].tolist()
        name = next(kind.__name__ for kind in type(fn).__mro__ if not kind.__name__.startswith("_"))
        allowed = support.text if isinstance(support, Allowed) else _SUPPORTS.get(repr(support), f"in {support}")
        advice = f"{name} outputs must be {allowed}. Correct it, mark it as missing, or change likelihood."
        convert.refuse(outside, argument, rows.names.y, f"the impossible value {value}", advice)


def _check_observed(run: Run) -> None:
    """Distributions do not check their values in a fit, and many give a finite density to impossible ones."""
    for name, (fn, value, _, mask) in run.observed.items():
        if isinstance(mask, Tensor) and (fn.log_prob(value).isnan() & ~mask).any():
            raise DataError(
                f"The observed site {name!r} has NaN, or an impossible value, where it is masked out. That would make "
                "every gradient NaN. Put any value there that its distribution can give, as by torch.nan_to_num."
            )
        try:
            support: Any = fn.support
        except NotImplementedError:
            continue
        is_masked = mask is not None or isinstance(cells(fn), MaskedDistribution) or value.isnan().any()
        if is_masked or constraints.is_dependent(support) or has_tensor_bounds(support):
            continue
        if not support.check(value).all():
            raise DataError(
                f"The observed site {name!r} has values that {type(cells(fn)).__name__} cannot give: they must be "
                f"{_SUPPORTS.get(repr(cells(fn).support), f'in {support}')}. Correct them, or change its distribution."
            )


class _AnyMatching(Messenger):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self._target = target

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        if msg["name"] == matching_site(self._target.name) and msg["value"] is None:
            msg["value"] = self._target.rows.groups.any_matching


def _check_sites(target: Target, point: Tensor, name: str) -> None:
    """`fit` handles the two sites of `shuffled` itself, so a handler inside the model must not alter them."""
    outputs = target.rows.outputs
    assert outputs is not None
    # A weighted prior can be drawn from only in small groups, and any matching serves here.
    given = _AnyMatching(target) if target.weighs_pairs or target.rows.candidates is not None else nullcontext()
    with target.substitute(point), poutine.block(hide=[name, matching_site(name)]), poutine.trace() as tracer, given:
        target.model(Data.from_rows(target.rows))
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


def _row_dimensions(target: Target, whole: Run, point: Tensor, view: Rows) -> dict[str, int]:
    """The values that have an entry for each row, and in which dimension. Nothing else may change its shape."""
    found = {}
    for name, value in target.execute(Start(point, 0.0), view).values.items():
        shape = whole.values[name].shape
        dims = [dim for dim, sizes in enumerate(zip(value.shape, shape, strict=True)) if sizes[0] != sizes[1]]
        if dims and divmod(value.shape[dims[0]], len(view)) == (shape[dims[0]] / len(target.rows), 0):
            found[name] = dims[0]
        elif dims:
            raise _SizedByRows(
                f"The site {name!r} has shape {tuple(shape)} on all the rows, and {tuple(value.shape)} on "
                f"{len(view)} of them, so the fit could not predict or be checked. Take its size from a number that "
                "is fixed outside the model, from data.num_groups, or from len(data.categories[...])."
            )
    return found


def _telling_rows(rows: Rows) -> list[Tensor]:
    """The first two rows; and those on which a size that comes from codes, such as `codes.max() + 1`, is least."""
    columns = [*rows.extras.values(), *([] if rows.group_codes is None else [rows.group_codes])]
    codes = [column.reshape(len(rows), -1)[:, 0] for column in columns]
    return [torch.arange(2, device=rows.x.device), *(column.double().argmin().repeat(2) for column in codes)]


def _check_rows(target: Target, point: Tensor, table: Tensor) -> tuple[dict[str, int], tuple[str, ...]]:
    """A subset of the rows must get the likelihood that it has in the whole. Gives `per_row` and `over_rows`."""
    rows = target.rows
    if len(rows) < 2:
        return {}, ()
    size = min(max(len(rows) // 2 - 1, 2), len(rows) - 1, 257)
    subset = torch.randperm(len(rows), device=table.device)[:size]
    whole = target.run(point)
    try:
        target = replace(target, per_row=_row_dimensions(target, whole, point, rows.take(subset)))
        with forked_streams(table.device):
            for few in _telling_rows(rows):
                _row_dimensions(target, whole, point, rows.take(few))
        part = target.run_rows(point, subset)
        found = part.pairs(table[subset])
    except (DataError, _SizedByRows):
        raise
    except (RuntimeError, ValueError, IndexError) as error:
        raise ValueError(f"The model fails on a subset of the rows. {_PER_ROW}") from error
    tolerance = torch.finfo(found.dtype).eps ** 0.35

    def close(a: Tensor, b: Tensor) -> bool:
        return a.shape == b.shape and torch.allclose(a, b, tolerance, tolerance, equal_nan=True)

    if not close(found, whole.pairs(table)[subset]):
        raise ValueError(f"A row's likelihood changes with the other rows that the model is given. {_PER_ROW}")
    for name, term in whole.terms.items():
        # A derived value, such as that of a site under `poutine.reparam`, has a term of 0.
        is_of_rows = name in target.per_row and (name in target.sites or not term.any())
        if not is_of_rows and not close(part.terms[name], term):
            raise ValueError(
                f"The model's other sites change with the rows that it is given, as {name!r} does. Make priors "
                "constants, not statistics of data.x, and observe per-row values only through ps.shuffled."
            )
    shared = [name for name in whole.values if name not in target.per_row]
    over_rows = [name for name in shared if not close(part.values[name].double(), whole.values[name].double())]
    return dict(target.per_row), tuple(over_rows)
