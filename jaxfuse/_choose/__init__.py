"""Whether a rewrite is made: its estimate, the policy, and the bound on memory."""
