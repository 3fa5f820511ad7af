"""Keep compiled programs between runs, in JAX's own persistent cache."""
