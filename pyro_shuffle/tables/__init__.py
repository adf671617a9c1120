"""Users' files and frames, turned into numbers and keys. Nothing here needs torch."""
