"""The built-in likelihoods. Each is one class, which owns its link, its priors and its distribution."""
