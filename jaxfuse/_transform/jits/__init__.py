"""Make the decorated copy of a `jax.jit`, which is called its twin."""
