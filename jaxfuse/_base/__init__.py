"""What every layer needs: options, reports, and the less stable parts of JAX."""
