"""MCMC kernels. Each updates the sites that it names, for all chains at once."""
