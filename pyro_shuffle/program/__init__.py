"""A Pyro program as a function of one vector."""
