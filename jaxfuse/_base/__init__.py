"""What every layer needs: options, reports, and the less stable parts of JAX."""

import time

# This is the first of our modules to run. A summary counts our import as overhead.
IMPORT_BEGAN = time.perf_counter()
