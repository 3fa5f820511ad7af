"""Sorting, `top_k` and `argmax` on integer keys, with the same results to the bit."""
