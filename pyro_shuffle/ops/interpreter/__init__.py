"""One compiled loop that runs any table of tensor operations on a CPU, so that no model needs a compiler of its own."""
