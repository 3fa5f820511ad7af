"""How a user's function reaches the engine."""
