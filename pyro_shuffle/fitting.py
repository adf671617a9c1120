"""What can be done with a model and data: simulate from the prior, fit, or load a saved fit."""

from __future__ import annotations

import os
import secrets
import warnings
from functools import cache, partial
from numbers import Integral
from typing import Any

import torch

from pyro_shuffle.data import Data
from pyro_shuffle.data.completions import what_is_unknown
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.engine_choice import choose_engine
from pyro_shuffle.errors import DataError
from pyro_shuffle.infer.engine import Job, Method
from pyro_shuffle.infer.estimate import Mode
from pyro_shuffle.infer.guards import require_counts
from pyro_shuffle.infer.mcmc.driver import MCMC
from pyro_shuffle.infer.mode import background
from pyro_shuffle.infer.mode.em import EM
from pyro_shuffle.infer.mode.ssem import SSEM
from pyro_shuffle.infer.plan import precision_notes
from pyro_shuffle.infer.svi.driver import SVI
from pyro_shuffle.matching import limits, probabilities
from pyro_shuffle.models.regression import ShuffledRegression
from pyro_shuffle.pooling.choice import Linking, check_linking, linking_program, linking_rows
from pyro_shuffle.pooling.completed_fit import fit_completed
from pyro_shuffle.pooling.stages import fit_in_one_model, fit_in_two_stages
from pyro_shuffle.pooling.weighted import check_can_weigh
from pyro_shuffle.posterior import owners
from pyro_shuffle.presentation import export
from pyro_shuffle.program.isolation import isolated, own_stream
from pyro_shuffle.program.target import Model, Target
from pyro_shuffle.program.validation import checked_target
from pyro_shuffle.progress import working
from pyro_shuffle.result import Result
from pyro_shuffle.runtime.checkpoint import Checkpoint, Loop
from pyro_shuffle.runtime.identity import identity
from pyro_shuffle.runtime.ranks import ALONE, meet
from pyro_shuffle.saved import fit as saved
from pyro_shuffle.tables.limits import check_size
from pyro_shuffle.threads import TURN


def fit(
    model: Model,
    data: Data,
    method: MCMC | SSEM | EM | SVI | None = None,
    seed: int | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    *,
    linking: Linking = None,
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool | None = None,
) -> Result:
    """Fit a model to data.

    The global random state, Pyro's parameter store and the user's modules are left as they were. Each finding of
    `result.diagnose()` is raised as a `ps.FitWarning`.

    Args:
        model: a `ps.ShuffledRegression`, a `ps.NCFR`, or any Pyro program `model(data)` that calls `ps.shuffled` once.
        data: a `ps.Data`.
        method: `ps.MCMC()`, the default, or `ps.SVI()` for a posterior; `ps.SSEM()` or `ps.EM()` for a mode.
        seed: one seed gives one result. By default it is drawn afresh, and noted in `result.plan`.
        device: "cpu" or "cuda". By default, where the data are.
        progress: show a progress bar, and name any other step that takes over two seconds. The result keeps this
            setting for its own slow calls, such as `report`.
        linking: how the pairs are found. With "flexible", a `ps.LinkingModel` draws pairings, `model` is fitted to
            each, and the draws are pooled. A Pyro program of your own may take that model's place. With "joint",
            `model` finds the pairs itself. By default "flexible" for the built-in linear regressor under MCMC with no
            `kernels`, and for data with survey weights; otherwise "joint".
        checkpoint: a file to which MCMC or SSEM saves its progress now and then, and on Ctrl-C. The same call then
            resumes from it, to the same result as if it had not stopped.
        distributed: under `torchrun`, MCMC and SSEM share their work if every rank makes the same call. With True,
            anything else is an error. With False, this rank fits alone.

    Returns:
        A `ps.Result`.

    Raises:
        DataError: if the data do not suit the model, as negative counts do not suit a Poisson likelihood.
        FitError: if the fit breaks down numerically.
        ValueError: if the model, the method and the options do not go together. The message says what to change.

    Example:
        >>> mode = ps.fit(ps.ShuffledRegression(), data, ps.EM("exact"), seed=0)
        >>> mode.summary()
    """
    _check_call(model, data, seed)
    method = MCMC() if method is None else method
    if not isinstance(method, MCMC | SSEM | EM | SVI):
        raise TypeError(f"method must be ps.MCMC(), ps.SVI(), ps.SSEM() or ps.EM(), not {method!r}.")
    if data.rows.y is None:
        raise DataError("y is None, so there is nothing to fit. Pass the outputs to ps.Data.")
    if not isinstance(method, MCMC | SSEM) and (checkpoint is not None or distributed):
        option = "distributed=True" if checkpoint is None else "checkpoint"
        raise ValueError(f"{option} is for ps.MCMC() and ps.SSEM(), not {type(method).__name__}. Leave it out.")
    if checkpoint is not None and not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"checkpoint is {checkpoint!r}. Give the path of a file, such as 'run.checkpoint'.")
    check_linking(linking)
    rows = data.rows.to(_usable(data.rows.x.device if device is None else device))
    given_seed = None if seed is None else int(seed)
    call = cache(partial(_identity, model, rows, method, linking, given_seed, checkpoint is not None))
    ranks, notes = meet(call, rows.x.device, distributed) if isinstance(method, MCMC | SSEM) else (ALONE, [])
    seed = ranks.gather(secrets.randbits(32) if seed is None else int(seed))[0]
    file = None if checkpoint is None else Checkpoint(checkpoint, call(), seed, ranks)
    seed = seed if file is None else file.seed
    progress = progress and not ranks.rank

    with working("Fitting", progress), isolated(rows, seed):
        target = _prepared(model, rows, notes)
        check_can_weigh(target, method)
        _check_can_draw_links(target, method)
        engine = choose_engine(target)
        # The model's own draws use the global stream, so the method takes a different one.
        generator = torch.Generator(rows.x.device).manual_seed(int(torch.randint(2**62, ())))
        job = Job(target, engine, generator, progress, Loop(file, ranks))
        linker, reasons = linking_program(linking, target, method)
        if linker is None:
            fitted = fit_in_one_model(method, job, seed)
        else:
            assert isinstance(method, MCMC)
            first = _prepared(linker, linking_rows(linker, rows.unweighted()), notes)
            if rows.names.predictors is None:
                fitted = fit_in_two_stages(method, job, first, seed, by_default=linking is None)
            else:
                fitted = fit_completed(method, job, first, seed)
    estimate = fitted.estimate
    notes += reasons
    if file is not None and file.resumed:
        notes.append(f"resumed from a checkpoint after {file.resumed:,} steps")
    if isinstance(estimate, Mode) and rows.groups.largest > limits.ONCE and not target.can_sum_ties(limits.TIES_ONCE):
        estimate.plan.notes.append(
            f"matches() is exact in groups of up to {limits.ONCE}, and counts "
            f"{probabilities.DRAWS:,} Metropolis draws in larger ones"
        )
    if target.rows.is_linked:
        estimate.plan.notes.append(
            f"the owners of wrong links are drawn after the fit, in blocks with up to {owners.MOST_WRONG} wrong links"
        )
    if isinstance(model, ShuffledRegression) and rows.names.design is not None:
        priors = "; ".join(f"{name} {text}" for name, text in model.term_priors(rows).items())
        notes.append(f"the priors that priors={{name: ...}} can replace, term by term: {priors or 'none'}")
    estimate.plan.notes += [
        *notes,
        *rows.notes,
        *precision_notes(rows.x),
        f"seed {seed}, {str(rows.x.dtype).removeprefix('torch.')} on {rows.x.device}",
    ]
    with working("Checking the fit", progress):
        result = Result(fitted, progress=progress)
        findings = result.diagnose()
    with TURN:
        for finding in findings:
            warnings.warn(finding.warning(), stacklevel=2)
    return result


def prior_predictive(model: Model, data: Data, draws: int = 500, seed: int | None = None) -> Any:
    """Draw the sites from the priors that `fit` would use on these data, and simulate outputs from each draw.

    Args:
        model: any model that `fit` takes. A `pyro.factor` counts as part of its prior, and an observed site does not.
        data: the data to be fitted. The built-in models scale their default priors by the outputs, so they need them.
            For a model of your own, `y` may be None.
        draws: how many.
        seed: one seed gives one result. By default it is drawn afresh.

    Returns:
        An `InferenceData` under ArviZ 0.23, or a `DataTree` under 1.x, with the groups `prior`, `prior_predictive`,
        `observed_data` and `constant_data`.

    Raises:
        ValueError: if the prior cannot be drawn from, as a flat one cannot.

    Example:
        >>> simulated = ps.prior_predictive(ps.ShuffledRegression(), data, draws=100, seed=0)
        >>> simulated.prior_predictive["y"].quantile([0.05, 0.95])
    """
    _check_call(model, data, seed)
    require_counts(draws=0 if draws is None else draws)
    rows = data.rows.to(data.rows.x.device)
    if (unknown := what_is_unknown(rows)) is not None:
        raise ValueError(
            f"In these data {unknown}, so the inputs and the scales of the priors are known only once a fit has drawn "
            "them. Use result.to_arviz('prior')."
        )
    check_size("The simulation", draws, len(rows) * rows.scaling.y.mean.numel(), "Lower `draws`.")
    seed = secrets.randbits(32) if seed is None else int(seed)
    with isolated(rows, seed):
        target = Target.unchecked(model, rows) if rows.y is None else checked_target(model, rows)
        return export.prior_tree(target, draws, own_stream(rows, seed))


def _check_call(model: Model, data: Data, seed: int | None) -> None:
    if not isinstance(data, Data):
        raise TypeError(f"data must be a ps.Data, not {type(data).__name__}. Wrap it: ps.Data(x, y, groups=labels).")
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"model must be a program such as ps.ShuffledRegression(), not {model!r}.")
    if seed is not None and not (isinstance(seed, Integral) and 0 <= seed < 2**63):
        raise ValueError(f"seed is {seed!r}. Give a whole number from 0, or None.")


def _prepared(model: Model, rows: Rows, notes: list[str]) -> Target:
    """The model, checked and given a background density that suits it. `notes` are told if that is its own."""
    checked = checked_target(model, rows)
    target = background.with_background(checked)
    note = f"an output with no partner has the likelihood averaged over up to {background.INPUTS} inputs"
    if target is not checked and note not in notes:
        notes.append(note)
    return target


def _check_can_draw_links(target: Target, method: Method) -> None:
    if target.rows.candidates is not None and not isinstance(method, MCMC):
        raise ValueError(
            f"The data have a linker's candidate pairs, among which ps.{type(method).__name__}() cannot draw links. "
            "Fit by ps.MCMC()."
        )


def _identity(
    model: Model, rows: Rows, method: Method, linking: Linking, seed: int | None, checkpoint: bool
) -> dict[str, Any]:
    with isolated(rows, 0):
        target = checked_target(model, rows)
        linker = linking_program(linking, target, method)[0]
        return identity(target, linker and checked_target(linker, linking_rows(linker, rows)), method, seed, checkpoint)


def load(
    path: str | os.PathLike[str],
    model: Any = None,
    device: str | torch.device | None = None,
    *,
    linking: Any = None,
    progress: bool = True,
) -> Result:
    """Read a fit that `result.save` wrote, in this release or an earlier one. No code is run from the file.

    Args:
        path: the file.
        model: the model as it was fitted, if it has code of your own: a function, a module, a `ps.Likelihood` or a
            prior function. If a built-in model has only one such part, that part is enough.
        device: where the fit is to predict. By default the CPU, wherever it was made.
        linking: the linking model as it was fitted, if it has code of your own.
        progress: whether this call, and those to the result, say what they are doing once they take two seconds.

    Returns:
        The whole `ps.Result`. Nothing is fitted again.

    Raises:
        DataError: if the file is missing, damaged, foreign or from a newer release, or if `model` is not the one that
            was fitted.

    Example:
        >>> result.save("fit.nc")
        >>> ps.load("fit.nc").summary()
    """
    with working("Loading the fit", progress):
        return _restored(saved.read(path, model, linking, _usable("cpu" if device is None else device)), progress)


def _restored(parts: saved.Parts, progress: bool) -> Result:
    result = Result(parts.fit, parts.posterior, parts.linking and _restored(parts.linking, progress), progress=progress)
    vars(result.diagnosis).update(parts.diagnosis)
    return result


def _usable(device: str | torch.device) -> torch.device:
    if str(device).partition(":")[0] not in ("cpu", "cuda"):  # Apple's "mps", for one, has no float64
        raise ValueError(f"device={str(device)!r} is not supported. Use device='cpu', or 'cuda' for an NVIDIA GPU.")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device={device!r} is not available here ({error}). Use device='cpu'.") from error
