"""The engines of general models, of networks and of the linking model. That of `NCFR` is in `ncfr/`."""
