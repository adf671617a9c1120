"""The `shuffled` primitive and the built-in Pyro programs."""
