"""NCFR's loops, compiled for the CPU. The notation is that of `ncfr/moves/`.

`columns.py` and `pairs.py` stand in for two passes over the rows in torch's sweep. The rest is the fused sweep, which
updates one chain at a time. Its inputs and outputs are standardised, and every linear function of the inputs is held as
its coordinates in their singular basis, so that its weights in their null space are integrated out.
"""
