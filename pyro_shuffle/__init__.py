from pyro_shuffle.errors import DataError, FitError, FitWarning

__all__ = ["DataError", "FitError", "FitWarning"]
