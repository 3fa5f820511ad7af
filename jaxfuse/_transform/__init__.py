"""From a Python function to a faster one."""
