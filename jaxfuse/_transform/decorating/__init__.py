"""The decorator, for each kind of function."""
