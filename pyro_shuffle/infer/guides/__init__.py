"""Guides for Pyro's own SVI."""
