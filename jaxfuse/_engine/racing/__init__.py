"""Time a few programs against each other, check their results, and remember the winner."""
