"""The updates that make up a sweep of `NCFR`."""
