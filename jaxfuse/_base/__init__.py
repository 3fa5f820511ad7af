"""Plain values, and the one module that touches the less stable parts of JAX."""
