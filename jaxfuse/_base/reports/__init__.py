"""What `explain` and `compare` return, and how it is shown."""
