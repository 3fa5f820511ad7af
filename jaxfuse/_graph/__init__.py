"""A jaxpr as a graph that can be edited."""
