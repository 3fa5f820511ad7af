"""Adapters that run other compilers on the benchmark workloads; each needs its own package."""
