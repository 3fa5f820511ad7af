"""What a rewrite is expected to cost, and who decides on it."""
