"""The updates of `ncfr/moves/` for a GPU, where a sweep's time is set by its number of launches.

Each file mirrors the one of its name there, which has the formulas, and gives the same draws from the same random
numbers. So it must take those numbers in the same order. Products of matrices are left to torch, and a Triton kernel
replaces each long chain of small operations between them. Nothing waits for the host.

There are no atomics. No program reads what another writes in the same launch, and a barrier stands between a program's
own reads and writes of one address, since its threads do not run in step. Triton would round a float argument to
float32, so such numbers are read from tensors.
"""
