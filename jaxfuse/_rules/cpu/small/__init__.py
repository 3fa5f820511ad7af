"""Small matrices, short axes and loops of tiny steps."""
