"""`explain` and `compare`."""
