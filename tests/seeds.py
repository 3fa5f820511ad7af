"""Seeds for random programs: fixed by default, and fresh under JAXFUSE_FUZZ_EXAMPLES."""

import os
import secrets

LONG_RUN = int(os.environ.get("JAXFUSE_FUZZ_EXAMPLES", "0"))
# Set in the environment, so that xdist's workers inherit it and collect the same tests.
if LONG_RUN:
    os.environ.setdefault("JAXFUSE_FUZZ_SEED", str(secrets.randbelow(10**9)))
FIRST = int(os.environ.get("JAXFUSE_FUZZ_SEED", "0"))


def seeds(quick):
    """A test's id holds its seed. JAXFUSE_FUZZ_SEED starts from that one again."""
    return range(FIRST, FIRST + (LONG_RUN or quick))
