"""Whether a fit has two stages, and which linking model draws its pairings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.infer.engine import Method
from pyro_shuffle.infer.mcmc.driver import MCMC
from pyro_shuffle.models import mismatch
from pyro_shuffle.models.completion import CompletionModel
from pyro_shuffle.models.linking import LinkingModel, several_outputs
from pyro_shuffle.models.linking_design import can_link, may_be_censored
from pyro_shuffle.models.linking_family import FamilyLinkingModel, needs_its_family
from pyro_shuffle.models.regression import ShuffledRegression
from pyro_shuffle.models.regressors import Linear
from pyro_shuffle.pooling.completed_choice import completion_model
from pyro_shuffle.pooling.little_noise import has_little_noise, leaves_little_noise
from pyro_shuffle.program.target import Model, Target

Linking = Literal["flexible", "joint"] | Model | None

_JOINT = "the model finds the pairs itself, as with linking='joint', since"
LITTLE_NOISE = f"{_JOINT} the outputs have less noise than the linking model could resolve"
_CENSORED = "the linking model reads the outputs as (time, event), and lets the censoring depend on the inputs"
_UNRANKED = {"categories": "categories with no order", "trials": "successes in varying numbers of trials"}


def check_linking(linking: Any) -> None:
    is_program = callable(linking) and not isinstance(linking, type)
    if not (linking is None or is_program or (isinstance(linking, str) and linking in ("flexible", "joint"))):
        raise ValueError(f"linking is {linking!r}. Give 'flexible', 'joint', or a program such as ps.LinkingModel().")


def linking_program(linking: Linking, target: Target, method: Method) -> tuple[Model | None, list[str]]:
    """The model that draws the pairings, or None if the fitted model does; and notes for the plan."""
    if target.rows.names.predictors is not None:
        return with_mismatch_priors(completion_model(linking, target, method), target), []
    if target.rows.weights is not None and _is_in_doubt(target):
        linking = _for_survey_weights(linking, target, method)
    if linking == "joint" or not _is_in_doubt(target):
        return None, []
    if linking is None and not _is_linear_by_default_kernels(target, method):
        return None, []
    obstacle = _obstacle(target, method)
    if linking is None:
        if obstacle is None and _has_several_outputs(target):
            obstacle = "the built-in linking model takes one output a row; for real data, fit each output alone"
        if obstacle is not None:
            return None, [f"{_JOINT} {obstacle}"]
        if _is_nearly_exact(target):
            return None, [LITTLE_NOISE]
    if obstacle is not None:
        raise ValueError(f"This fit cannot have a linking model, since {obstacle}. Pass linking='joint'.")
    program = _built_in(target) if linking is None or isinstance(linking, str) else linking
    if isinstance(program, LinkingModel | FamilyLinkingModel) and _has_several_outputs(target):
        raise several_outputs(target.rows)
    notes = []
    if isinstance(program, LinkingModel):
        if callable(linking) and (unranked := _UNRANKED.get(_outputs(target) or "")):
            raise ValueError(
                f"ps.LinkingModel sees the outputs through their ranks, which cannot describe {unranked}. Pass "
                "linking='flexible', which chooses a linking model of the likelihood's own family."
            )
        if not can_link(target.rows.with_flat_outputs()):
            notes.append(_CENSORED)
    return with_mismatch_priors(program, target), notes


def _built_in(target: Target) -> Model:
    """The linking model that suits the outputs."""
    model = target.program
    if isinstance(model, ShuffledRegression) and needs_its_family(model.likelihood, target.rows):
        return FamilyLinkingModel(model.likelihood)
    return LinkingModel()


def linking_rows(program: Model, rows: Rows) -> Rows:
    """The rows that the linking model `program` is fitted to. The built-in ones take a single column as a vector."""
    given = program.program if isinstance(program, WithPriors) else program
    if isinstance(given, CompletionModel):
        return given.rows(rows)
    return rows.with_flat_outputs() if isinstance(given, LinkingModel | FamilyLinkingModel) else rows


def _for_survey_weights(linking: Linking, target: Target, method: Method) -> Linking:
    """Pairs that were found without regard to the weights would keep part of the unweighted fit's bias."""
    if linking == "joint":
        raise ValueError(
            "The data have survey weights, which linking='joint' cannot honour: they say nothing of which pairs are "
            "likely. Leave out linking=, or build the data without weights=."
        )
    if (obstacle := _obstacle(target, method)) is not None:
        raise ValueError(
            f"The data have survey weights, which need a linking model, but {obstacle}. Leave out weights=."
        )
    is_unknown = linking is None and _outputs(target) is None and not _has_one_ordered_output(target.rows)
    if is_unknown or (not callable(linking) and _has_several_outputs(target)):
        raise ValueError(
            "The data have survey weights, which need a linking model, and the built-in one takes one output a row, "
            "with an order. Fit each output alone, use ps.ShuffledRegression, or pass a linking model of your own. "
            "For (time, event), pass linking='flexible'."
        )
    return "flexible" if linking is None and not _is_linear_by_default_kernels(target, method) else linking


def _has_one_ordered_output(rows: Rows) -> bool:
    targets = [] if rows.names.encoding is None else rows.names.encoding.targets
    is_unordered = any(len(column.levels or ()) > 2 and not column.ordered for column in targets)
    return can_link(rows.with_flat_outputs()) and not is_unordered


def _is_in_doubt(target: Target) -> bool:
    rows = target.rows
    if rows.groups.largest > 1:
        return True
    if rows.mismatch is None or not rows.mismatch.doubtful.any():
        return False
    return not mismatch.is_zero(_mismatch_priors(target).get(mismatch.RATE))


def _is_linear_by_default_kernels(target: Target, method: Method) -> bool:
    model = target.program
    is_linear = isinstance(model, ShuffledRegression) and isinstance(model.regressor, Linear)
    return is_linear and isinstance(method, MCMC) and method.kernels is None


def _outputs(target: Target) -> str | None:
    """What the likelihood takes its outputs to be. None for a program of the user's, which does not say."""
    model = target.program
    return model.likelihood.outputs if isinstance(model, ShuffledRegression) else None


def _has_several_outputs(target: Target) -> bool:
    """Whether a row's columns are separate outputs, and not the parts of one."""
    if can_link(target.rows.with_flat_outputs()):
        return False
    model = target.program
    if not isinstance(model, ShuffledRegression):
        return not may_be_censored(target.rows)
    return model.likelihood.outputs == "numbers" or model.likelihood.trials is not None


def _is_nearly_exact(target: Target) -> bool:
    model = target.program
    assert isinstance(model, ShuffledRegression)
    return has_little_noise(target.rows.with_flat_outputs(), model)


def proves_nearly_exact(target: Target, pairings: Tensor) -> bool:
    """Whether half of the drawn `pairings` (M, N) show too little noise for ranks. Chains mix badly if so."""
    model = target.program
    if not (isinstance(model, ShuffledRegression) and isinstance(model.regressor, Linear)):
        return False
    rows = target.rows.with_flat_outputs()
    verdicts = [leaves_little_noise(rows, model, pairing) for pairing in pairings]
    return 2 * sum(verdicts) >= len(verdicts)


def _obstacle(target: Target, method: Method) -> str | None:
    if not isinstance(method, MCMC):
        return f"only ps.MCMC() draws pairings, and the method is {type(method).__name__}"
    if target.has_row_sites:
        return "the model has a latent value for each row, which must move with the pairs"
    if target.weighs_pairs:
        return "the linking model would not see the model's log_weight"
    return None


def with_mismatch_priors(program: Model, target: Target) -> Model:
    """The linking model `program`, with the priors on false pairs that the fitted model was given."""
    priors = _mismatch_priors(target)
    return WithPriors(program, priors) if priors else program


def _mismatch_priors(target: Target) -> Mapping[str, Any]:
    with _ChosenPriors({}) as chosen:
        target.sample()[0].first_point(0.0)
    return chosen.seen


class _ChosenPriors(Messenger):
    """Notes the priors on false pairs that a model is given, and puts `priors` in their place."""

    def __init__(self, priors: Mapping[str, Any]) -> None:
        super().__init__()
        self._priors = priors
        self.seen: dict[str, Any] = {}

    def _pyro_post_mismatch_priors(self, msg: dict[str, Any]) -> None:
        self.seen |= msg["value"]
        msg["value"] = {**msg["value"], **self._priors}


@dataclass(frozen=True, eq=False, repr=False)
class WithPriors:
    """A linking model, whose priors on false pairs give way to `priors`."""

    program: Model
    priors: Mapping[str, Any]

    def __call__(self, data: Data) -> Any:
        with _ChosenPriors(self.priors):
            return self.program(data)

    def __repr__(self) -> str:
        return f"{self.program!r}\n  with the fitted model's priors on {', '.join(self.priors)}"
