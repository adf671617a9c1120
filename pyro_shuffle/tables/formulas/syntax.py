"""A formula's parts: its targets, its terms, its offsets and its group effects.

formulaic splits the text into tokens and expands the operators. It is given placeholders for the variables, since it
would run a variable's text as Python.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables.formulas.expressions import Expression, Use
from pyro_shuffle.tables.notes import listed

_LONGEST = 20_000  # characters
_MOST_PRODUCTS = 1_000_000  # that expanding a power such as (a + b + c)^2 may form
_QUOTED = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'""")
_PACKAGE = re.compile(rf"({_QUOTED.pattern})|\b(?:splines|stats|survival)::")
_EXAMPLE = "such as 'log(income) ~ age + sex * region + (1 | clinic)'"


class Terms(NamedTuple):
    """A sum of products of variables, lowest order first."""

    products: list[tuple[Expression, ...]]
    intercept: bool

    @property
    def uses(self) -> list[Use]:
        return [use for product in self.products for variable in product for use in variable.uses]


class GroupTerm(NamedTuple):
    """`(terms | a:b)`: the terms have effects of their own for each combination of the columns `by`."""

    terms: Terms
    by: tuple[str, ...]
    correlated: bool


class Formula(NamedTuple):
    text: str
    targets: list[Expression]
    is_survival: bool  # whether they were given as Surv(time, event)
    terms: Terms
    offsets: list[Expression]
    groups: list[GroupTerm]
    has_dot: bool  # whether "." stands for the columns with no other use
    is_binomial: bool  # whether the targets are successes and trials, as cbind(successes, failures) gives

    @property
    def outputs(self) -> list[str]:
        """The columns of the left side."""
        return list(dict.fromkeys(use.name for target in self.targets for use in target.uses))

    @property
    def uses(self) -> list[Use]:
        """The columns of the right side, apart from those that only group."""
        offsets = [use for offset in self.offsets for use in offset.uses]
        slopes = [use for group in self.groups for use in group.terms.uses]
        return list(dict.fromkeys([*self.terms.uses, *offsets, *slopes]))

    @property
    def baselines(self) -> list[tuple[str, object]]:
        """The columns whose first category the formula chooses, each with that category."""
        every = [self.terms, *(group.terms for group in self.groups)]
        variables = [variable for terms in every for product in terms.products for variable in product]
        return [(one.uses[0].name, one.baseline) for one in variables if one.baseline is not None]

    @property
    def groupings(self) -> list[str]:
        return list(dict.fromkeys(name for group in self.groups for name in group.by))

    @property
    def inputs(self) -> list[str]:
        """All the columns of the right side."""
        return list(dict.fromkeys([*(use.name for use in self.uses), *self.groupings]))


def parse(text: Any, others: Sequence[str] = ()) -> Formula:
    """`others` are the columns that a "." stands for."""
    if not isinstance(text, str) or len(text) > _LONGEST:
        raise DataError(f"formula must be a text of at most {_LONGEST:,} characters, {_EXAMPLE}.")
    text = text.strip()
    sides = _split(_PACKAGE.sub(r"\1", text), "~")
    if len(sides) != 2 or not all(sides):
        _fail(text, f"needs a target, one ~, and terms, {_EXAMPLE}")
    reader = _Reader(text, others)
    ordinary = ["1"]
    offsets = []
    groups = []
    for sign, summand in _summands(sides[1]):
        offset = _arguments(summand, "offset")
        group = _group_sides(summand)
        if offset is None and group is None:
            ordinary += [sign, summand]
        elif sign == "-":
            _fail(text, f"subtracts {summand}. Add it with +, or leave it out")
        elif offset is not None:
            offsets.append(Expression(", ".join(offset)))
        elif group is not None:
            groups += reader.group_terms(*group)
    terms = reader.terms(" ".join(ordinary))
    survival = _time_and_event(text, sides[0])
    binomial = _successes_and_trials(text, sides[0])
    targets = _targets(text, survival or binomial or _outputs(text, sides[0]))
    formula = Formula(text, targets, bool(survival), terms, offsets, groups, reader.saw_dot, bool(binomial))
    if not (terms.products or terms.intercept or groups or reader.saw_dot):
        _fail(text, "has no terms")
    return formula


def _fail(text: str, problem: str) -> NoReturn:
    raise DataError(f"The formula {listed([text])} {problem}.")


def _outer(text: str) -> str:
    """The text, with spaces in place of whatever is in quotes or inside brackets."""
    depth = 0
    kept = []
    for character in _QUOTED.sub(lambda found: "_" * len(found[0]), text):
        depth -= character in ")]}"
        kept.append(" " if depth > 0 else character)
        depth += character in "([{"
        if depth < 0 or character in "`'\"":
            _fail(text, f"has a {character} that nothing matches")
    if depth:
        _fail(text, "has a bracket that is never closed")
    return "".join(kept)


def _split(text: str, separator: str) -> list[str]:
    """At the separators that are outside all brackets."""
    cuts = [found.span() for found in re.finditer(separator, _outer(text))]
    starts = [0, *(end for _, end in cuts)]
    ends = [*(start for start, _ in cuts), len(text)]
    return [text[start:end].strip() for start, end in zip(starts, ends, strict=True)]


def _summands(text: str) -> list[tuple[str, str]]:
    parts = list(zip(["+", *re.findall("[+-]", _outer(text))], _split(text, "[+-]"), strict=True))
    parts = parts if parts[0][1] else parts[1:]  # after a leading sign
    if not all(summand for _, summand in parts):
        _fail(text, "has a + or a - with no term after it")
    return parts


def _arguments(text: str, function: str) -> list[str] | None:
    """Those of a call of `function`, if the text is one."""
    if not re.fullmatch(rf"{function} *\( *\)", _outer(text)):
        return None
    return _split(text[text.index("(") + 1 : -1], ",")


def _group_sides(text: str) -> tuple[str, str, bool] | None:
    """What stands on either side of the bar of a group effect, and whether the bar is single."""
    if not re.fullmatch(r"\( *\)", _outer(text)) or "|" not in _outer(inner := text[1:-1]):
        return None
    sides = _split(inner, r"\|\|?")
    if len(sides) != 2 or not all(sides):
        _fail(text, "is no group effect. Write one as (1 | clinic) or (1 + age | clinic)")
    return sides[0], sides[1], "||" not in _outer(inner)


def _time_and_event(text: str, left: str) -> list[str] | None:
    """Those of Surv(time, event), in which either may be given by name."""
    parts = _arguments(left, "Surv")
    if parts is None:
        return None
    named = {}
    unnamed = []
    for part in parts:
        if found := re.fullmatch(r"(\w+)\s*=(?!=)\s*(.+)", part, re.DOTALL):
            named[found[1]] = found[2]
        else:
            unnamed.append(part)
    named |= dict(zip([name for name in ("time", "event") if name not in named], unnamed, strict=False))
    if len(parts) != 2 or named.keys() != {"time", "event"}:
        _fail(text, "needs Surv(time, event), with two columns. Times are right-censored, and all start from 0")
    return [named["time"], named["event"]]


def _successes_and_trials(text: str, left: str) -> list[str] | None:
    """Those of R's cbind(successes, failures), or of brms's successes | trials(n)."""
    sides = _split(left, r"\|")
    if len(sides) == 2 and len(trials := _arguments(sides[1], "trials") or []) == 1:
        if trials[0].isdecimal():
            _fail(text, f"has equal trials. Write {sides[0]} alone on its left side, and pass trials={trials[0]}")
        return [sides[0], trials[0]]
    parts = _arguments(left, "cbind")
    if parts is None:
        return None
    if len(parts) != 2:
        _fail(text, "needs cbind(successes, failures). For several outputs, write y1 + y2 + y3 ~ ..")
    successes, failures = parts
    difference = _split(failures, "-")
    if difference[1:] == [successes] and difference[0].isdecimal():
        return _successes_and_trials(text, f"{successes} | trials({difference[0]})")
    if difference[1:] == [successes] and Expression(successes).column:
        return [successes, difference[0]]
    return [successes, f"({successes}) + ({failures})"]


def _outputs(text: str, left: str) -> list[str]:
    if re.search(r"\|\s*(cens|weights|trunc|se|mi|rate|trials) *\(", _outer(left)):
        _fail(
            text,
            "has an addition of brms on its left side, where only successes | trials(n) is known. For a censored time "
            "write Surv(time, event), and for survey weights pass weights=..",
        )
    if re.search(r"[-*/:^|<>=]", _outer(left)):
        binomial = ", or cbind(k, n - k) for k successes in n trials" if "/" in _outer(left) else ""
        _fail(text, f"computes on its left side. Write I({left}) for that{binomial}")
    return _split(left, r"\+")


def _targets(text: str, parts: Sequence[str]) -> list[Expression]:
    targets = [Expression(part) for part in parts]
    if not all(target.uses for target in targets):
        _fail(text, "has a target that names no column")
    if len({target.text for target in targets}) < len(targets):
        _fail(text, "names a target twice")
    return targets


class _Reader:
    """Expands sums and products of variables."""

    def __init__(self, text: str, others: Sequence[str]) -> None:
        self._text = text
        self._others = others
        self._variables: dict[str, Expression] = {}  # by their placeholders
        self.saw_dot = False

    def terms(self, text: str) -> Terms:
        from formulaic import Formula as Expanded  # slow to import
        from formulaic.errors import FormulaicError
        from formulaic.parser.algos.tokenize import tokenize

        try:
            masked = " ".join(self._masked(token) for token in tokenize(text))
            width = max(len(set(re.findall(r"v\d+", masked))), 2)
            if any(width ** min(int(power), 99) > _MOST_PRODUCTS for power in re.findall(r"\^ (\d+)", masked)):
                _fail(self._text, "has a power that makes too many interactions. Lower it")
            if re.search(r"v\d+ \^", masked):
                _fail(self._text, "has a column to a power, which would mean the column itself. Write I(age^2) for one")
            found: Any = Expanded(masked)
            products = [[factor.expr for factor in term.factors] for term in found]
        except (FormulaicError, StopIteration, SyntaxError, TypeError, RecursionError) as error:
            reason = re.sub(r"\bv\d+\b", self._unmasked, str(error).partition("\n")[0]).rstrip(".")
            advice = "Check its operators; arithmetic goes inside I(), and a name with spaces in `backticks`"
            _fail(self._text, f"cannot be read ({reason}). {advice}")
        intercept = ["1"] in products
        products = [product for product in products if product != ["1"]]
        if any(name not in self._variables for product in products for name in product):
            _fail(self._text, "multiplies a term by a number. Write arithmetic inside I(), such as I(2 * age)")
        return Terms([tuple(self._variables[name] for name in product) for product in products], intercept)

    def group_terms(self, left: str, right: str, correlated: bool) -> list[GroupTerm]:
        """One for each grouping on the right: `a/b` is `a` and `a:b`."""
        terms = self.terms(left)
        products = self.terms(right).products
        if not (terms.intercept or terms.products) or not products:
            _fail(self._text, f"has the empty group effect ({left} | {right})")
        groupings = [tuple(variable.column or "" for variable in product) for product in products]
        if not all(map(all, groupings)):
            _fail(self._text, f"groups by {right}. Name columns after the bar, as in clinic, a/b or a:b")
        return [GroupTerm(terms, by, correlated) for by in groupings]

    def _masked(self, token: Any) -> str:
        kind = token.kind.value
        word = token.token
        if word == "." and kind != "name":
            self.saw_dot = True
            return f"({' + '.join(self._placeholder(f'`{name}`') for name in self._others) or '1 - 1'})"
        if kind == "name":
            return self._placeholder(f"`{word}`")
        if kind == "python":
            if word.startswith("offset("):
                _fail(self._text, "has an offset inside another term. Add it alone, as + offset(log(years))")
            return self._placeholder(word if re.fullmatch(r"[\w.]+\( *\)", _outer(word)) else f"I({word})")
        if "|" in word:
            _fail(self._text, "has a bar outside a group effect. Add each alone and in brackets, as + (1 | clinic)")
        if word == "in":
            return "%in%"
        if not re.fullmatch(r"[-+*/:^()]+|[0-9]+", word):
            _fail(self._text, f"has {word!r} among its terms. Write arithmetic and comparisons inside I()")
        return word.replace("**", "^")

    def _placeholder(self, text: str) -> str:
        variable = Expression(text)
        if not variable.uses:
            _fail(self._text, f"has the term {variable.text}, which names no column")
        for name, known in self._variables.items():
            if known.text == variable.text:
                return name
        self._variables[f"v{len(self._variables)}"] = variable
        return f"v{len(self._variables) - 1}"

    def _unmasked(self, found: re.Match[str]) -> str:
        return self._variables[found[0]].text if found[0] in self._variables else found[0]
