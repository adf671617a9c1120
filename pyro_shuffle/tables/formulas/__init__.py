"""Model formulas: their syntax, the fixed list of functions that they may call, and their design matrices."""
