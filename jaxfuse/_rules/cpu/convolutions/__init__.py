"""Convolutions that miss the fast kernels of XLA:CPU."""
