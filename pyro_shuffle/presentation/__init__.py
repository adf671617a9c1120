"""A fit as tables, pictures, pages and ArviZ data."""
