"""Seeds for random programs: fixed by default, and fresh under JAXFUSE_FUZZ_EXAMPLES."""

import os

LONG_RUN = int(os.environ.get("JAXFUSE_FUZZ_EXAMPLES", "0"))
# For a long run, conftest.py draws it.
FIRST = int(os.environ.get("JAXFUSE_FUZZ_SEED", "0"))


def seeds(quick):
    """A test's id holds its seed. JAXFUSE_FUZZ_SEED starts from that one again."""
    return range(FIRST, FIRST + (LONG_RUN or quick))
