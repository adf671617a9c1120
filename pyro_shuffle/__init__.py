"""Bayesian regression, on Pyro, for data whose pairing of inputs and outputs is lost."""

from pyro_shuffle import distributions, guides, kernels, plots
from pyro_shuffle.data import Data
from pyro_shuffle.errors import DataError, FitError, FitWarning
from pyro_shuffle.fit import fit
from pyro_shuffle.infer.em import EM
from pyro_shuffle.infer.mcmc import MCMC
from pyro_shuffle.infer.ssem import SSEM
from pyro_shuffle.infer.svi import SVI
from pyro_shuffle.models.buffets import IBP
from pyro_shuffle.models.likelihoods import Likelihood
from pyro_shuffle.models.marginalize import marginalize
from pyro_shuffle.models.ncfr import NCFR
from pyro_shuffle.models.primitive import shuffled
from pyro_shuffle.models.regression import ShuffledRegression
from pyro_shuffle.models.regressors import MLP
from pyro_shuffle.result import Result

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
    "FitError",
    "FitWarning",
    "Likelihood",
    "Result",
    "ShuffledRegression",
    "distributions",
    "fit",
    "guides",
    "kernels",
    "marginalize",
    "plots",
    "shuffled",
]
