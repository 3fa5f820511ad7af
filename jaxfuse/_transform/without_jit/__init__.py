"""Trace and compile a decorated function that has no `jit` of its own."""
