"""Workloads, real models and the scripts that time them. Run each with `python -m`."""
