"""The rewrite of a whole jaxpr."""
