"""Names of scopes by which we know our own equations in a trace."""

UNPACKING_SCOPE = "jaxfuse_unpack"
