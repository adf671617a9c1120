"""The search for the modes of a posterior, from many starts that are spread over the prior."""
