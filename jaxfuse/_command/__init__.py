"""`enable`, and `python -m jaxfuse`, which is built on it."""
