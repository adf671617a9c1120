"""`python -m pyro_shuffle` is the `pyro-shuffle` command."""

from pyro_shuffle.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
