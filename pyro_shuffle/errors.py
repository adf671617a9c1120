"""The package's exceptions, warnings and findings."""

from __future__ import annotations

from typing import NamedTuple


class DataError(ValueError):
    """The data cannot be used as given. The message names the argument, the row and the way out."""


class FitError(RuntimeError):
    """A fit broke down numerically, so there is no result."""


class FitWarning(UserWarning):
    """A result exists, but there is a reason to doubt it. `code` is that of its finding.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=ps.FitWarning):  # stop at any finding
        ...     ps.fit(ps.ShuffledRegression(), data, ps.EM("exact"), seed=0)
    """

    code = ""


CODES = (
    "influence",
    "misfit",
    "ecological",
    "unidentified",
    "modes",
    "candidates",
    "truncation",
    "divergences",
    "rhat",
    "ess",
    "approximate",
    "unchecked",
)
"""The codes of findings, in the order in which to attend to them."""


class Finding(NamedTuple):
    """A reason to doubt a fit. The message says what was seen, what it means and what to try.

    Attributes:
        code: its kind, such as "misfit" or "ess".
        message: the finding in full sentences.
        without_rows: the message for a shared report, if `message` shows a row, a key or a value; otherwise None.
    """

    code: str
    message: str
    without_rows: str | None = None

    def __str__(self) -> str:
        return f"[{self.code}] {self.message}"

    def warning(self) -> FitWarning:
        warning = FitWarning(str(self))
        warning.code = self.code
        return warning
