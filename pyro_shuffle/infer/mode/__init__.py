"""Posterior modes: EM and sparse stochastic EM."""
