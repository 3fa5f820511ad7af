"""See the calls of a `jit`: under `--compare`, `--calls` and "measure"."""
