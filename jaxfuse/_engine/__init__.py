"""From a whole jaxpr to a faster one."""
