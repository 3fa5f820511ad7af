"""The three drivers, which find where a rule applies and put its matches to the planner."""
