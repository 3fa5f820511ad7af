"""Carry a traced program through JAX's transformations, and rewrite it when it is lowered."""
