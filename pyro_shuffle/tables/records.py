"""From tables and the names of their columns to the arrays of a data set."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import (
    auxiliary,
    codes,
    encoding,
    features,
    formula_columns,
    formula_groups,
    keys,
    repeats,
    totals,
    weights,
)
from pyro_shuffle.tables.draft import Draft, in_outputs_alone
from pyro_shuffle.tables.encoding import Column, Encoding
from pyro_shuffle.tables.formulas.syntax import Formula, parse
from pyro_shuffle.tables.notes import counted, listed
from pyro_shuffle.tables.options import names
from pyro_shuffle.tables.predictors import Predictors
from pyro_shuffle.tables.roles import Roles
from pyro_shuffle.tables.sources import Sources
from pyro_shuffle.tables.table import Table, as_index

_INCOMPLETE = (
    "Inputs must be complete. No row is dropped unasked, since that changes which rows can match. Fill it in, "
    "leave the column out with features=..., or pass drop_incomplete=True. To draw a feature's missing values with the "
    "rest of the fit, pass impute=True."
)


class Records(NamedTuple):
    x: pd.DataFrame
    y: pd.DataFrame | pd.Series
    extras: dict[str, np.ndarray]
    encoding: Encoding
    kept: np.ndarray  # for each row of the inputs' table, whether it is in x
    auxiliary: pd.DataFrame  # for each row of x, the key's columns and the usable ones that are no features
    key_columns: tuple[Hashable, ...]  # those of `auxiliary` that are the key's
    weights: str | None  # the extra that holds the survey weights
    sources: Sources
    predictors: Predictors | None = None  # if x holds arbitrary values in place of some that are not known


class Chosen(NamedTuple):
    """The columns that the user named, as their tables spell them."""

    targets: list[Hashable]
    key: list[tuple[Hashable, Hashable]]  # in the inputs' table, and in the outputs'
    extras: list[Hashable]
    categorical: list[Hashable]
    keyless: int  # how many inputs went for lack of a key


def prepare(inputs: Table, outputs: Table, roles: Roles) -> Chosen:
    """Find the named columns. Then stop at rows of totals and rows with no key, or take them out if asked to."""
    for table in (inputs, outputs):
        if not len(table):
            raise DataError(f"{table.name} is empty. It needs at least one row.")
    key = keys.columns(roles.by, inputs, outputs)
    if not names(roles.target):
        raise DataError(f"Name the column to explain with target=.... {outputs.name} has {listed(outputs.frame, 12)}.")
    _check_sides(inputs, outputs, roles)
    targets = outputs.require(names(roles.target), "the target")
    extras = inputs.require(names(roles.extras), "an extra")
    carried = in_outputs_alone(inputs, outputs, names(roles.features))
    categorical = _require(inputs, outputs, carried, roles.categorical, "named as categorical")
    if both := [name for _, name in key if name in targets]:
        raise DataError(f"Column {both[0]!r} is both the target and the key. Choose another for by=....")
    input_key = [name for name, _ in key]
    output_key = [name for _, name in key]
    used = [name for name in _require(inputs, outputs, carried, roles.features, "a feature") if name not in carried]
    used += weights.column(inputs, outputs, roles.weights)
    if roles.features is None or (roles.formula is not None and roles.formula.has_dot):
        used = list(inputs.frame)
    if inputs is outputs:
        totals.settle(inputs, [*used, *extras, *input_key, *targets])
        keys.check_cells(inputs, input_key, roles.drop_incomplete)
        keys.drop_missing(inputs, input_key, roles.drop_incomplete)
        return Chosen(targets, key, extras, categorical, 0)
    totals.settle(inputs, [*used, *extras, *input_key])
    totals.settle(outputs, [*output_key, *targets, *carried])
    keys.check_cells(inputs, input_key, roles.drop_incomplete)
    keys.check_cells(outputs, output_key, roles.drop_incomplete)
    keyless = keys.drop_missing(inputs, input_key, roles.drop_incomplete)
    keys.drop_missing(outputs, output_key, roles.drop_incomplete)
    return Chosen(targets, key, extras, categorical, keyless)


def _require(inputs: Table, outputs: Table, carried: list[Hashable], wanted: Any, role: str) -> list[Hashable]:
    """Columns of the inputs' table, or `carried` ones of the outputs'."""
    of_outputs = [name for name in names(wanted) if inputs.find(name) is None and outputs.find(name) in carried]
    of_inputs = [name for name in names(wanted) if name not in of_outputs]
    return [*inputs.require(of_inputs, role), *outputs.require(of_outputs, role)]


def encode(
    inputs: Table,
    outputs: Table,
    roles: Roles,
    chosen: Chosen,
    linkers: list[Hashable] | None,
    by_position: bool = False,
) -> Records:
    """Check and encode the columns. In a linked table, `linkers` are those about the links; otherwise it is None."""
    labels = row_labels(inputs, outputs, roles.row_labels)
    key = [name for name, _ in chosen.key]
    weighting = weights.column(inputs, outputs, roles.weights)
    taken = [*key, *weighting, *(linkers or ()), *map(inputs.find, [*names(roles.row_labels), *chosen.targets])]
    taken += repeats.column(inputs, roles.repeats)
    draft = Draft(inputs, outputs, roles, chosen.categorical, by_position, by_position and linkers is None)
    feature_names, formula = _features(draft.inputs, draft.outputs, roles, chosen, taken, linked=linkers is not None)
    draft.fill(feature_names, formula)
    inputs = draft.inputs
    outputs = draft.outputs
    recipe = _recipe(inputs, outputs, roles, chosen, feature_names, formula)
    extras = extra_values(inputs, recipe.extras)
    weighed = {name: weights.read(inputs, name) for name in weighting}
    advice = None if roles.drop_incomplete else _INCOMPLETE
    if formula is None:
        x = encoding.matrix(inputs, recipe.features)
        if not x.shape[1]:
            doubts = " ".join(inputs.notes.urgent) or "Add one that varies."
            raise DataError(f"{inputs.name} has no column that can serve as a feature. {doubts}")
        y = target_values(outputs, recipe.targets, isinstance(roles.target, str) or np.ndim(roles.target) == 0)
        _check_codes(inputs, outputs, recipe, roles.drop_incomplete)
        kept = complete(inputs, x, recipe.features, extras | weighed, advice)
        x = x if kept.all() else x[kept]
        made: dict[str, np.ndarray] = {}
    else:
        formula = formula_columns.with_event(outputs, formula, recipe.targets)
        raw = formula_columns.read_fitted(inputs, formula, recipe.features, chosen.categorical)
        _check_codes(inputs, outputs, recipe, roles.drop_incomplete)
        advice = advice and advice.replace("with features=...", "of the formula")
        kept = complete(inputs, pd.DataFrame(), [], raw.numbers | extras | weighed, advice)
        recipe, (x, made) = formula_columns.learn(inputs, formula, recipe, raw.take(kept), kept)
        y = formula_columns.targets(outputs, recipe)
        if recipe.design is not None and roles.repeats is None:
            formula_groups.note_single_rows(inputs, recipe.design, len(x))
    _check_observed(outputs, y)
    # In a table that also holds the target, any other column may have travelled with the output.
    holds_target = any(inputs.find(name) is not None for name in chosen.targets)
    others = [] if holds_target else [name for name in inputs.frame if name not in (*taken, *feature_names)]
    spare = auxiliary.frame(inputs, key, others, chosen.categorical)[kept].reset_index(drop=True)
    x.index = labels[0][kept]
    y.index = labels[1]
    fitted_weights = weights.as_extra(inputs, {name: values[kept] for name, values in weighed.items()})
    extras = {name: values[kept] for name, values in extras.items()} | made | fitted_weights
    recipe, predictors = draft.finish(recipe, kept)
    used = [*feature_names, *chosen.extras, *weighting]
    sources = Sources.of(*draft.originals, chosen.key, kept, used, chosen.targets)
    sources = sources._replace(output_columns=draft.output_columns)
    weights_name = next(iter(fitted_weights), None)
    return Records(x, y, extras, recipe, kept, spare, tuple(key), weights_name, sources, predictors)


def _features(
    inputs: Table, outputs: Table, roles: Roles, chosen: Chosen, taken: list[Hashable], linked: bool
) -> tuple[list[Hashable], Formula | None]:
    """The raw columns of the inputs that the model uses, and the formula, in which any "." has been spelt out."""
    formula = roles.formula
    if roles.features is None:
        found = features.usable(inputs, [*taken, *chosen.extras], chosen.categorical, linked)
        _note_unused(inputs, outputs, roles, chosen, found)
    elif formula is not None and formula.has_dot:
        in_offsets = [use.name for offset in formula.offsets for use in offset.uses]
        apart = [*taken, *chosen.extras, *map(inputs.find, [*formula.groupings, *in_offsets])]
        formula = parse(formula.text, list(map(str, features.usable(inputs, apart, chosen.categorical, linked))))
        found = inputs.require(formula.inputs, "a feature")
    else:
        found = inputs.require(names(roles.features), "a feature")
    if inputs is outputs and (both := [name for name in found if name in chosen.targets]):
        where = "features=..." if formula is None else "the formula's right side"
        raise DataError(f"Column {both[0]!r} is both the target and a feature. Take it out of {where}.")
    return found, formula


def _recipe(
    inputs: Table, outputs: Table, roles: Roles, chosen: Chosen, feature_names: list[Hashable], formula: Formula | None
) -> Encoding:
    for name in roles.reference or ():
        if inputs.find(name) not in feature_names and outputs.find(name) not in chosen.targets:
            raise DataError(f"reference names {name!r}, but the features are {listed(feature_names, 20)}.")
    baselines = roles.baselines(inputs)
    of_targets = roles.baselines(outputs)
    orders = encoding.orders(outputs, chosen.targets, names(roles.levels))
    if formula is None:
        columns = [encoding.learn(inputs, name, chosen.categorical, baselines.get(name)) for name in feature_names]
        targets = [encoding.learn_target(outputs, name, orders[name], of_targets.get(name)) for name in chosen.targets]
    else:
        columns = formula_columns.learn_features(inputs, formula, chosen.categorical, baselines)
        targets = formula_columns.learn_targets(outputs, formula, orders, of_targets)
    extras = [encoding.learn(inputs, name, chosen.categorical, quiet=True) for name in chosen.extras]
    for column in extras:
        if column.levels:
            line = (
                f"The extra {column.name!r} holds codes from 0 for {listed(column.levels, 20)}, as in data.categories."
            )
            inputs.notes.add(line)
    return Encoding(columns, targets, extras, list(inputs.values.na_values), "," in inputs.marks | outputs.marks)


def _check_observed(outputs: Table, y: pd.DataFrame | pd.Series) -> None:
    for name, count in pd.DataFrame(y).isna().sum().items():
        if count == len(y):
            raise DataError(f"The target {name!r} of {outputs.name} is missing in every row. Choose another.")
        if count:
            outputs.notes.add(f"The target {name!r} is missing in {counted(count, 'row')}, taken as missing at random.")


def _note_unused(inputs: Table, outputs: Table, roles: Roles, chosen: Chosen, feature_names: list[Hashable]) -> None:
    inputs.notes.add(f"The features are {listed(feature_names, 20)}.")
    if inputs is outputs:
        return
    if twice := [name for name in chosen.targets if inputs.find(name) is not None]:
        line = f"{inputs.name} also has {listed(twice)}, which is no feature unless named in features=...."
        inputs.notes.add(line, urgent=True)
    known = [*(name for _, name in chosen.key), *map(outputs.find, names(roles.row_labels)), *chosen.targets, ""]
    if ignored := [name for name in outputs.frame if inputs.find(name) is None and name not in known]:
        inputs.notes.add(f"Not used: {listed(ignored, 10)} of {outputs.name}, unless named in features=....")


def _check_codes(inputs: Table, outputs: Table, recipe: Encoding, drop_incomplete: bool) -> None:
    def numeric(table: Table, columns: list[Column]) -> dict[Hashable, np.ndarray]:
        return {column.name: column.values(table) for column in columns if column.levels is None}

    of_inputs = numeric(inputs, [*recipe.features, *recipe.extras])
    of_outputs = numeric(outputs, recipe.targets)
    incomplete = [] if drop_incomplete else list(of_inputs)
    codes.check(inputs, of_inputs | of_outputs if inputs is outputs else of_inputs, incomplete)
    codes.check(outputs, of_outputs)


def _check_sides(inputs: Table, outputs: Table, roles: Roles) -> None:
    for name in names(roles.target):
        if outputs.find(name) is None and inputs.find(name) is not None:
            if roles.formula is not None and roles.formula.is_binomial and name != roles.formula.outputs[0]:
                raise DataError(
                    f"The trials {name!r} are in {inputs.name}, so they are no part of the output. Write the successes "
                    f"alone on the formula's left side, and pass extras={name!r} to the data and trials={name!r} to "
                    "the model."
                )
            raise DataError(
                f"The target {name!r} is in {inputs.name}, not in {outputs.name}. Give the table of features first, "
                "and the table of targets second."
            )
    for name in in_outputs_alone(inputs, outputs, names(roles.extras)):
        raise DataError(
            f"Column {name!r} is in the outputs' table, {outputs.name}, so it is shuffled along with the target: "
            "which input row it belongs to is unknown, and it cannot be an extra. Make it a feature, or a formula's "
            "offset(...). If both tables record it, add it to the key."
        )
    for name in in_outputs_alone(inputs, outputs, names(roles.features)):
        if name in map(outputs.find, names(roles.target)):
            raise DataError(f"Column {name!r} is both the target and a feature. Take it out of the features.")


def row_labels(inputs: Table, outputs: Table, columns: Any) -> list[pd.Index]:
    """For each table, the first of `columns` that it has, or else its own labels. The outputs prefer the last."""
    columns, found = names(columns), []
    for name in columns:
        if outputs.find(name) is None:
            inputs.require([name], "the row labels")
    for table, choices in ((inputs, columns), (outputs, columns[::-1])):
        name, labels = next((table.find(one) for one in choices if table.find(one) is not None), None), table.labels
        if name is not None:
            column = table.text(name, markers=False)
            bad = (column.isna() | column.duplicated()).to_numpy()
            table.refuse(bad, name, "a missing or repeated label ({cell})", "row_labels=... must tell the rows apart.")
            labels = as_index(column)
        elif not labels.is_unique:
            table.notes.add(f"The index of {table.name} repeats labels, so its rows go by position.", urgent=True)
            labels = pd.RangeIndex(len(table))
        found.append(labels)
    return found


def extra_values(table: Table, columns: Sequence[Column]) -> dict[str, np.ndarray]:
    """Categories give their codes. Whole numbers are integers, unless a frame holds them as floats."""
    found = {}
    for column in columns:
        values = column.values(table, encoding.advice(column.name))
        floats = column.levels is None and table.column(table.find(column.name)).dtype.kind == "f"
        found[str(column.name)] = values if floats or (values % 1).any() else values.astype(np.int64)
    return found


def target_values(table: Table, columns: Sequence[Column], single: bool) -> pd.DataFrame | pd.Series:
    y = pd.DataFrame({column.name: column.values(table) for column in columns})
    return y.iloc[:, 0] if single else y


def complete(
    table: Table, x: pd.DataFrame, columns: Sequence[Column], extras: Mapping[Any, np.ndarray], advice: str | None
) -> np.ndarray:
    """Which rows have all their inputs. With `advice`, one that does not is an error."""
    kept = np.ones(len(table), bool)
    found = {one.name: x[one.headings[0]].to_numpy() if one.headings else one.values(table) for one in columns}
    for name, values in (found | dict(extras)).items():
        kept &= ~(missing := np.isnan(values))
        if advice is not None and missing.any():
            own = table.find(name)
            word = table.kind(own) == "text" and table.text(own, markers=False)[missing].notna().any()
            way = (
                f"{advice} If that is a category of its own, pass categorical={name!r} to the fit." if word else advice
            )
            if any(one.name == name and not one.headings for one in columns):
                way = f"If an empty cell means no, write a word for that in each. {way}"
            if missing.sum() == 1 and (missing[0] or missing[-1]):
                way += " If the row holds units, totals or a note, remove it."
            table.refuse(missing, own, "a missing value ({cell})", way)
    if len(kept) and not kept.any():
        raise DataError(f"Every row of {table.name} lacks some input. Leave out columns with features=....")
    if not kept.all():
        line = f"{counted((~kept).sum(), 'row')} of {table.name} had missing inputs, and went unused."
        table.notes.add(line, urgent=True)
    return kept


def shuffled(
    inputs: Table, outputs: Table, roles: Roles, overlap: str | None, loose: bool
) -> tuple[Records, keys.Keys, bool]:
    """The records of tables that share a key, their groups, and whether the tables overlap only in part."""
    if overlap not in (None, "full", "partial"):
        raise DataError(f"overlap={overlap!r} is unknown. Give 'full', 'partial', or None to judge from the sizes.")
    chosen = prepare(inputs, outputs, roles)
    records = encode(inputs, outputs, roles, chosen, None)
    groups = keys.shared([inputs] if inputs is outputs else [inputs, outputs], chosen.key, loose)
    groups = keys.Keys([groups.codes[0], groups.codes[-1]], groups.labels)
    keys.report(groups, inputs, outputs, chosen.key)
    if not chosen.key:
        inputs.notes.add(
            "No key was named, so all the rows form one group, which says little of the effects. Name the key with "
            "by=..., or pass paired=True if the rows belong together as they stand.",
            urgent=True,
        )
    groups = groups.of(records.kept, np.ones(len(outputs), bool))
    dropped = int((~records.kept).sum()) + chosen.keyless
    if roles.repeats is not None:
        counts = repeats.counts(inputs, outputs, roles.repeats)
        dropped = int(counts[~records.kept].sum()) + chosen.keyless
        copied = np.repeat(np.arange(len(records.x)), counts[records.kept])
        records = _repeated(records, copied)
        groups = groups.of(copied, np.ones(len(outputs), bool))
        if overlap is None:
            repeats.note_spare_outputs(groups, dropped, outputs)
    elif overlap is None and repeats.may_repeat(groups):
        repeats.check_sizes(groups, inputs, outputs)
    return records, groups, keys.judge(groups, overlap, dropped, inputs.notes)


def _repeated(records: Records, copied: np.ndarray) -> Records:
    """With those rows of x, in their order."""
    if repeats.EXTRA in records.extras:
        raise DataError(
            f"With repeats, the data have an extra of their own called {repeats.EXTRA!r}. Rename that column."
        )
    if records.predictors is not None:
        unknown = records.predictors.describe(records.encoding)
        raise DataError(
            f"repeats needs every feature to be known for each input, but {unknown}. "
            "Leave out those features, or give the inputs' table a row for each output in place of repeats, and add "
            "(1 | id) to the formula. If the feature is the occasion, put it in those rows and in the key."
        )
    if not len(copied):
        raise DataError("Every input that has repeats is incomplete. Leave out columns with features=....")
    extras = {name: values[copied] for name, values in records.extras.items()}
    extras[repeats.EXTRA] = np.unique(copied, return_inverse=True)[1]
    if records.weights is not None:
        extras[records.weights] = extras[records.weights] / extras[records.weights].mean()
    return records._replace(
        x=records.x.iloc[copied],
        extras=extras,
        auxiliary=records.auxiliary.iloc[copied].reset_index(drop=True),
        sources=records.sources._replace(inputs=records.sources.inputs.iloc[copied].reset_index(drop=True)),
    )


def paired(
    inputs: Table, outputs: Table, roles: Roles, chosen: Chosen, linkers: list[Hashable] | None = None
) -> Records:
    """The records of rows that belong together by position."""
    records = encode(inputs, outputs, roles, chosen, linkers, by_position=True)
    if len(inputs) != len(outputs):
        raise DataError(
            f"Paired rows go by position, but {inputs.name} has {len(inputs):,} and {outputs.name} has "
            f"{len(outputs):,}. Make them line up, or name a key with by=... in place of paired=True."
        )
    sources = records.sources._replace(outputs=records.sources.outputs[records.kept].reset_index(drop=True))
    return records._replace(y=records.y[records.kept], sources=sources)
