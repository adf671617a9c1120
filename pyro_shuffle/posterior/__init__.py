"""Questions to a finished fit."""
