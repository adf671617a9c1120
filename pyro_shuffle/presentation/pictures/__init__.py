"""The code behind `ps.plots`. Matplotlib is imported only when something is drawn."""
