"""Everything that differs between supported JAX versions, or that JAX does not promise to keep."""

from jaxfuse._base.compat import xla_cpu
from jaxfuse._base.compat.jaxprs import *
from jaxfuse._base.compat.jit import *
from jaxfuse._base.compat.lowering import *
from jaxfuse._base.compat.names import *
from jaxfuse._base.compat.rules import *
from jaxfuse._base.compat.tracing import *
