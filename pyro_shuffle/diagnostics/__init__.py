"""Summaries and checks of a finished fit."""
