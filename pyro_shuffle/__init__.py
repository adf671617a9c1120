"""Bayesian regression, on Pyro, for data whose pairing of inputs and outputs is lost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pyro_shuffle.errors import DataError, FitError, FitWarning

if TYPE_CHECKING:
    from pyro_shuffle import distributions, guides, kernels, plots
    from pyro_shuffle.data import Data
    from pyro_shuffle.fitting import fit, load, prior_predictive
    from pyro_shuffle.infer.mcmc.driver import MCMC
    from pyro_shuffle.infer.mode.em import EM
    from pyro_shuffle.infer.mode.ssem import SSEM
    from pyro_shuffle.infer.svi.driver import SVI
    from pyro_shuffle.models.buffets import IBP
    from pyro_shuffle.models.likelihoods import Likelihood
    from pyro_shuffle.models.linking import LinkingModel
    from pyro_shuffle.models.linking_family import FamilyLinkingModel
    from pyro_shuffle.models.marginalize import marginalize
    from pyro_shuffle.models.ncfr import NCFR
    from pyro_shuffle.models.primitive import shuffled
    from pyro_shuffle.models.regression import ShuffledRegression
    from pyro_shuffle.models.regressors import MLP
    from pyro_shuffle.result import Result
    from pyro_shuffle.tables.notes import DataWarning
    from pyro_shuffle.tables.reading import read_table

__version__ = "0.1.0"
__all__ = [
    "EM",
    "IBP",
    "MCMC",
    "MLP",
    "NCFR",
    "SSEM",
    "SVI",
    "Data",
    "DataError",
    "DataWarning",
    "FamilyLinkingModel",
    "FitError",
    "FitWarning",
    "Likelihood",
    "LinkingModel",
    "Result",
    "ShuffledRegression",
    "distributions",
    "fit",
    "guides",
    "kernels",
    "load",
    "marginalize",
    "plots",
    "prior_predictive",
    "read_table",
    "shuffled",
]

# Names are imported on first use, so that `pyro-shuffle --help` need not wait for torch.
_HOMES = {
    "Data": "data",
    "fit": "fitting",
    "load": "fitting",
    "prior_predictive": "fitting",
    "EM": "infer.mode.em",
    "MCMC": "infer.mcmc.driver",
    "SSEM": "infer.mode.ssem",
    "SVI": "infer.svi.driver",
    "IBP": "models.buffets",
    "Likelihood": "models.likelihoods",
    "marginalize": "models.marginalize",
    "LinkingModel": "models.linking",
    "FamilyLinkingModel": "models.linking_family",
    "NCFR": "models.ncfr",
    "shuffled": "models.primitive",
    "ShuffledRegression": "models.regression",
    "MLP": "models.regressors",
    "Result": "result",
    "DataWarning": "tables.notes",
    "read_table": "tables.reading",
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = import_module(f"{__name__}.{_HOMES.get(name, name)}")
        globals()[name] = getattr(module, name) if name in _HOMES else module
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
