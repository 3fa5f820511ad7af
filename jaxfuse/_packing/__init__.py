"""Weights that are joined and laid out once."""
