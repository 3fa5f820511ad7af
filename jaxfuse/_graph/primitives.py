"""What we know about primitives, by name. Any other passes through untouched."""

from jax.extend.core import JaxprEqn
from jaxfuse._base.compat import name_of

CONTRACTIONS = frozenset({"dot_general", "conv_general_dilated"})

# Each entry of the result depends on the same entry of each operand, and on nothing else.
ELEMENTWISE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    clz complex conj convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1
    floor ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p log2 logistic lt max
    min mul ne neg nextafter not one_minus_square or polygamma population_count pow pvary real
    reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical
    sign sin sinh sqrt square sub tan tanh xor zeta
    """.split()  # noqa: SIM905
)

# The operations that take a processor about one instruction.
ARITHMETIC = frozenset(
    """
    abs add add_any and convert_element_type eq ge gt integer_pow le lt max min mul ne neg not
    one_minus_square or pvary select_n square sub
    """.split()  # noqa: SIM905
)

REDUCTIONS = frozenset(
    f"reduce_{kind}" for kind in ("sum", "max", "min", "prod", "and", "or", "xor")
)
JOINS = frozenset({"concatenate", "stack"})
CUTS = frozenset({"split", "unstack"})
VIEWS = frozenset({"transpose", "reshape", "squeeze", "broadcast_in_dim"})
CUMULATIVE = frozenset({"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"})
SCATTERS = frozenset({"scatter", *(f"scatter-{x}" for x in ("add", "sub", "mul", "min", "max"))})
FACTORISATIONS = frozenset({"cholesky", "lu", "lu_pivots_to_permutation", "qr", "triangular_solve"})
INDEXING = frozenset({"slice", "dynamic_slice", "gather", "pad", "rev", "iota"})

# These only steer derivatives, and every derivative is taken before the rewrite.
IDENTITIES = frozenset({"stop_gradient", "name"})

# Cheap, and with nothing to them but their values.
LIGHT = ELEMENTWISE | REDUCTIONS | JOINS | CUTS | VIEWS | INDEXING | IDENTITIES
# Equal operands give equal results, so one copy may stand in for another, anywhere.
REPEATABLE = LIGHT | CONTRACTIONS


def is_contraction(eqn: JaxprEqn) -> bool:
    return name_of(eqn) in CONTRACTIONS
