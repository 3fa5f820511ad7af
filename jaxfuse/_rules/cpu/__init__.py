"""Forms that avoid a slow path of XLA:CPU. No other platform gets them."""
