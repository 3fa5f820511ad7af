"""A call's arguments: their names, which are traced, and which cannot have changed."""
