"""One variable of a formula, such as `age` or `log(income + 1)`. It is read as a syntax tree, and never executed."""

from __future__ import annotations

import ast
import difflib
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables.formulas import functions
from pyro_shuffle.tables.formulas.functions import Basis, State
from pyro_shuffle.tables.notes import listed

_TOKEN = re.compile(
    r"""%in%|`[^`]+`|"[^"]*"|'[^']*'|(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|(?:[^\W\d]|\.(?=[^\W\d]))[\w.]*"""
)
_TRUTHS = {"True": True, "TRUE": True, "False": False, "FALSE": False}
_OPERATORS: dict[type, Callable[..., np.ndarray]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Not: np.logical_not,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
_FUNCTIONS = [*functions.PLAIN, *functions.LEARNING, *functions.CATEGORIES]


class Use(NamedTuple):
    """A column, as a formula uses it."""

    name: str
    as_categories: bool = False  # whatever it holds


Values = Mapping[Use, np.ndarray | pd.Categorical]


class Expression:
    """`text` is its usual spelling, and `uses` are its columns. Anything but a formula's own syntax is an error.

    `baseline` is the category that it puts first, as `relevel(region, "North")` does, or else None.
    """

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        self.uses: list[Use] = []
        self.baseline: object = None
        self._words: dict[str, str] = {}  # by the Python names that stand for them in the tree
        masked = _TOKEN.sub(self._mask, self.text)
        # As in R, ^ is a power, and !, & and | bind less tightly than a comparison.
        masked = re.sub(r"\|\|?", " or ", re.sub("&&?", " and ", masked.replace("^", "**")))
        masked = re.sub("!(?!=)", " not ", masked)
        try:
            self._tree = ast.parse(" ".join(masked.split()), mode="eval").body
            self._check(self._tree)
            self.text = self._spelling(self._tree)
        except (SyntaxError, RecursionError, MemoryError, OverflowError):
            self._fail("cannot be read. Check its brackets, and put a name with odd characters in `backticks`")

    @property
    def column(self) -> str | None:
        """The column's name, if the expression is only that, or only takes it as categories."""
        return self.uses[0].name if isinstance(self._tree, ast.Name) or self._takes_categories(self._tree) else None

    def evaluate(self, values: Values, states: dict[str, State]) -> np.ndarray | pd.Categorical | Basis:
        """A number or a category for each row, or several numbers. Functions learn into `states` when first run."""
        with np.errstate(all="ignore"):
            return self._value(self._tree, values, states)

    def _mask(self, found: re.Match[str]) -> str:
        word = found[0]
        if re.match(r"\.?\d", word):
            return word
        if word == "%in%":
            return " in "
        if word in _TRUTHS:
            return str(_TRUTHS[word])
        if word[0] in "'\"":
            word = f'"{word[1:-1]}"' if '"' not in word[1:-1] else word
        elif re.fullmatch(r"`[^\W\d][\w.]*`", word) and word[1:-1] not in _TRUTHS:
            word = word[1:-1]
        self._words[f"w{len(self._words)}"] = word
        return f" w{len(self._words) - 1} "

    def _spelling(self, node: ast.AST) -> str:
        text = ast.unparse(node).replace(" ** ", "^").replace(" and ", " & ").replace(" or ", " | ")
        text = text.replace("not ", "!").replace(" in ", " %in% ")
        return re.sub(r"\bw\d+\b", lambda found: self._words[found[0]], text)

    def _word(self, node: ast.AST) -> str:
        return self._words.get(node.id, "") if isinstance(node, ast.Name) else ""

    def _is_quoted(self, node: ast.AST) -> bool:
        return self._word(node).startswith(("'", '"'))

    def _function(self, node: ast.Call) -> str:
        return self._word(node.func).removeprefix("np.")

    def _takes_categories(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and self._function(node) in functions.CATEGORIES

    def _fail(self, problem: str) -> NoReturn:
        raise DataError(f"In the formula, {listed([self.text])} {problem}.")

    def _check(self, node: ast.AST) -> None:
        """Refuse all but the allowed syntax, and note the columns."""
        if isinstance(node, ast.Name) and self._word(node):
            if not self._is_quoted(node):
                self._note(Use(self._word(node).strip("`")))
        elif isinstance(node, ast.Call):
            self._check_call(node)
        elif _is_membership(node):
            self._check(self._comparisons(node))
        elif not _is_number(node):
            for operand in self._operation(node)[1]:
                self._check(operand)

    def _check_call(self, node: ast.Call) -> None:
        name = self._function(node)
        if name in functions.INSTEAD:
            self._fail(f"calls {name}(), which a formula does not have. {functions.INSTEAD[name].rstrip('.')}")
        if name not in _FUNCTIONS:
            near = difflib.get_close_matches(name, _FUNCTIONS, 1)
            hint = f" Did you mean {near[0]}()?" if near else ""
            self._fail(
                f"calls a function that a formula does not have.{hint} It has {', '.join(_FUNCTIONS)} and offset. For "
                "any other, add its values to the table as a column"
            )
        if name in functions.CATEGORIES:
            self._check_categories(node)
            return
        learns = name in functions.LEARNING
        signature = inspect.signature(functions.LEARNING[name] if learns else functions.PLAIN[name])
        parameters = list(signature.parameters.values())[learns:]
        keywords = {self._words.get(keyword.arg or "", ""): keyword.value for keyword in node.keywords}
        try:
            signature.replace(parameters=parameters).bind(*node.args, **keywords)
            is_sound = bool(node.args) and (learns or not keywords)
        except TypeError:
            is_sound = False
        if not is_sound:
            self._fail(f"has the wrong arguments. They are {name}({', '.join(one.name for one in parameters)})")
        for argument in node.args[:1] if learns else node.args:
            self._check(argument)
        for option in [*node.args[1:], *keywords.values()] if learns else ():
            self._constant(option)

    def _check_categories(self, node: ast.Call) -> None:
        """factor(x), or with a baseline relevel(factor(x), ref="a") and C(x, Treatment("a"))."""
        name = self._function(node)
        column = node.args[0] if node.args else node
        options = self._options(node, 1, "ref")
        if name == "relevel" and isinstance(column, ast.Call) and self._takes_categories(column):
            column = column.args[0] if len(column.args) == 1 and not column.keywords else column
        if name == "C" and len(options) == 1 and isinstance(contrast := options[0], ast.Call):
            options = self._options(contrast, 0, "reference") if self._function(contrast) == "Treatment" else options
        most = int(name in ("C", "relevel"))
        if (
            node is not self._tree
            or not self._word(column)
            or len(options) > most
            or not all(map(self._is_label, options))
        ):
            self._fail("must be factor(column) alone, or with a baseline relevel(column, ref='North')")
        for option in options:
            self.baseline = self._word(option)[1:-1] if self._is_quoted(option) else self._constant(option)
        self._note(Use(self._word(column).strip("`"), as_categories=True))

    def _options(self, node: ast.Call, start: int, keyword: str) -> list[ast.expr]:
        """The arguments from the place `start` on. The call itself stands for any with another name than `keyword`."""
        named = [one.value if self._words.get(one.arg or "") == keyword else node for one in node.keywords]
        return [*node.args[start:], *named]

    def _is_label(self, node: ast.AST) -> bool:
        return self._is_quoted(node) or _is_number(node)

    def _comparisons(self, node: Any) -> ast.expr:
        """`x %in% c(a, b)`, as `x == a | x == b`."""
        (choices,) = node.comparators
        is_list = isinstance(choices, ast.Call) and self._function(choices) == "c" and not choices.keywords
        if not (self._word(node.left) and is_list and choices.args):
            self._fail("must have a column before %in% and a list after it, as in (dose %in% c(1, 2))")
        each: list[ast.expr] = [ast.Compare(node.left, [ast.Eq()], [choice]) for choice in choices.args]
        return each[0] if len(each) == 1 else ast.BoolOp(ast.Or(), each)

    def _note(self, use: Use) -> None:
        if use not in self.uses:
            self.uses.append(use)

    def _operation(self, node: ast.AST) -> tuple[Callable[..., np.ndarray], list[ast.expr]]:
        operator: ast.AST = node
        operands: list[ast.expr] = []
        if isinstance(node, ast.BinOp):
            operator, operands = node.op, [node.left, node.right]
        elif isinstance(node, ast.UnaryOp):
            operator, operands = node.op, [node.operand]
        elif isinstance(node, ast.BoolOp):
            rest = node.values[1] if len(node.values) == 2 else ast.BoolOp(node.op, node.values[1:])
            operator, operands = node.op, [node.values[0], rest]
        elif isinstance(node, ast.Compare) and len(node.ops) == 1:
            operator, operands = node.ops[0], [node.left, *node.comparators]
        if type(operator) not in _OPERATORS:
            self._fail("may hold only columns, numbers, + - * / ^, one comparison at a time, ! & |, and functions")
        return _OPERATORS[type(operator)], operands

    def _constant(self, node: ast.AST) -> Any:
        """A function's option: a number, a truth value, or a list of numbers."""
        if isinstance(node, ast.Constant) and _is_number(node):
            return node.value
        if self._word(node) in ("T", "F"):
            return self._word(node) == "T"
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub) and _is_number(node.operand):
            return -self._constant(node.operand)
        if isinstance(node, ast.List | ast.Tuple) and node.elts:
            return [self._constant(item) for item in node.elts]
        if isinstance(node, ast.Call) and self._function(node) == "c" and node.args and not node.keywords:
            return [self._constant(item) for item in node.args]
        self._fail("has an option that is not a number, True, False or a list of numbers")

    def _value(self, node: ast.AST, values: Values, states: dict[str, State]) -> Any:
        if isinstance(node, ast.Name):
            return self._word(node)[1:-1] if self._is_quoted(node) else values[Use(self._word(node).strip("`"))]
        if isinstance(node, ast.Constant):
            return np.float64(self._constant(node))
        if self._takes_categories(node):
            return values[self.uses[0]]
        if isinstance(node, ast.Call):
            return self._call(node, values, states)
        if _is_membership(node):
            return self._value(self._comparisons(node), values, states)
        operator, operands = self._operation(node)
        parts = [self._value(operand, values, states) for operand in operands]
        if operator in (np.equal, np.not_equal) and any(isinstance(part, pd.Categorical) for part in parts):
            same = self._is_level(*parts)
            return same if operator is np.equal else 1 - same
        numbers = [self._numbers(part, operand) for part, operand in zip(parts, operands, strict=True)]
        found = operator(*numbers).astype(float)
        # A comparison must not turn the logarithm of a negative number, or a missing target, into a plain 0.
        return np.where(np.isnan(numbers[0]) | np.isnan(numbers[-1]), np.nan, found)

    def _call(self, node: ast.Call, values: Values, states: dict[str, State]) -> Any:
        name = self._function(node)
        if name in functions.PLAIN:
            return functions.PLAIN[name](*(self._numbers(self._value(one, values, states), one) for one in node.args))
        x = np.atleast_1d(self._numbers(self._value(node.args[0], values, states), node.args[0]))
        options = [self._constant(option) for option in node.args[1:]]
        keywords = {self._words[keyword.arg or ""]: self._constant(keyword.value) for keyword in node.keywords}
        state = states.setdefault(self._spelling(node), {})
        finite = np.isfinite(x)  # the caller names the other rows
        if not finite.any():
            return x
        try:
            found = functions.LEARNING[name](state, x[finite], *options, **keywords)
        except (ValueError, TypeError) as error:
            self._fail(f"cannot be computed: {str(error).rstrip('.')}")
        columns = found.columns if isinstance(found, Basis) else found
        filled = np.full((len(x), *columns.shape[1:]), np.nan)
        filled[finite] = columns
        if not isinstance(found, Basis):
            return filled
        beyond = 0 if found.bounds is None else int(((x < found.bounds[0]) | (x > found.bounds[1])).sum())
        return found._replace(columns=filled, beyond=beyond)

    def _numbers(self, value: Any, node: ast.AST) -> np.ndarray:
        if isinstance(value, pd.Categorical):
            self._fail(f"needs numbers, but {self._spelling(node)!r} holds categories: {listed(value.categories)}")
        if isinstance(value, str):
            self._fail(f"uses the text {value!r}, which can only be compared with a column of categories, by == or !=")
        if isinstance(value, Basis):
            self._fail(f"computes with {self._spelling(node)!r}, which is several columns. Let it stand alone")
        return value

    def _is_level(self, left: Any, right: Any) -> np.ndarray:
        column, level = (left, right) if isinstance(left, pd.Categorical) else (right, left)
        level = f"{level:g}" if isinstance(level, np.float64) else level
        if not isinstance(level, str) or level not in column.categories:
            self._fail(f"must compare the column with one of its categories, in quotes: {listed(column.categories)}")
        return np.where(column.isna(), np.nan, column == level)


def _is_membership(node: ast.AST) -> bool:
    return isinstance(node, ast.Compare) and [type(operator) for operator in node.ops] == [ast.In]


def _is_number(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float) and np.isfinite(float(node.value))
