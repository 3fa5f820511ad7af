"""`python -m jaxfuse`."""
