"""The bound on temporary memory, as far as it can be kept without compiling."""
