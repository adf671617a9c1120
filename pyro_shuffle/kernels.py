"""MCMC kernels, to compose by site name in `ps.MCMC(kernels=[...])`."""

from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.infer.kernel import Kernel
from pyro_shuffle.infer.mcmc.kernels.buffet import Buffet
from pyro_shuffle.infer.mcmc.kernels.carried import CarriedSwaps
from pyro_shuffle.infer.mcmc.kernels.conjugate import Conjugate
from pyro_shuffle.infer.mcmc.kernels.discrete import DiscreteGibbs
from pyro_shuffle.infer.mcmc.kernels.hmc import HMC
from pyro_shuffle.infer.mcmc.kernels.jumps import Jumps
from pyro_shuffle.infer.mcmc.kernels.matchings import CandidateMoves, ExactMatchings, Swaps
from pyro_shuffle.infer.mcmc.kernels.nuts import NUTS
from pyro_shuffle.ncfr.kernel import Factors
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.pyro_kernel import PyroKernel

__all__ = [
    "HMC",
    "NUTS",
    "Buffet",
    "CandidateMoves",
    "CarriedSwaps",
    "Conjugate",
    "Density",
    "DiscreteGibbs",
    "ExactMatchings",
    "Factors",
    "Groups",
    "Jumps",
    "Kernel",
    "PairScores",
    "PyroKernel",
    "State",
    "Swaps",
]
