"""The fused sweep of NCFR with gates: one chain's updates, compiled for the CPU.

The notation is that of `ncfr/moves/`. Inputs and outputs are standardised, and every linear function of the inputs is
held as its coordinates in their singular basis, so that its weights in their null space are integrated out.
"""
