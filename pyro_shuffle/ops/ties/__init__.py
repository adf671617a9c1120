"""Exact sums and draws over the matchings of groups whose outputs take few distinct values, at any size.

`sums.py` is their face in torch. The other files hold numba loops, and are imported on first use.
"""
