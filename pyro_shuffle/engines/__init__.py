"""The engines of general models and of networks. That of `NCFR` is in `ncfr/`."""
