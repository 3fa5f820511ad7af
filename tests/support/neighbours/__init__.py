"""A check that a rule's author does not choose. `docs/design.md` says how to use it."""
