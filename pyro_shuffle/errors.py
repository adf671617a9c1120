"""The package's exceptions and warnings."""


class DataError(ValueError):
    """The data cannot be used as given. The message names the argument, the row and the way out."""


class FitError(RuntimeError):
    """A fit broke down numerically, so there is no result."""


class FitWarning(UserWarning):
    """A result exists, but there is a reason to doubt it."""
