"""The rewrites, one to a file."""
