"""The same result from less arithmetic."""
