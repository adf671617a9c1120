"""The second stage of a two-stage fit: the user's model, fitted to each pairing that a linking model drew."""
