"""MCMC kernels, to compose by site name in `ps.MCMC(kernels=[...])`."""

from pyro_shuffle.infer.density import Density, State
from pyro_shuffle.infer.kernels.adapter import PyroKernel
from pyro_shuffle.infer.kernels.base import Kernel
from pyro_shuffle.infer.kernels.buffet import Buffet
from pyro_shuffle.infer.kernels.carried import CarriedSwaps
from pyro_shuffle.infer.kernels.conjugate import Conjugate
from pyro_shuffle.infer.kernels.discrete import DiscreteGibbs
from pyro_shuffle.infer.kernels.factors import Factors
from pyro_shuffle.infer.kernels.hmc import HMC
from pyro_shuffle.infer.kernels.jumps import Jumps
from pyro_shuffle.infer.kernels.matchings import CandidateMoves, ExactMatchings, Swaps

__all__ = [
    "HMC",
    "Buffet",
    "CandidateMoves",
    "CarriedSwaps",
    "Conjugate",
    "Density",
    "DiscreteGibbs",
    "ExactMatchings",
    "Factors",
    "Jumps",
    "Kernel",
    "PyroKernel",
    "State",
    "Swaps",
]
