"""What XLA:CPU does, which depends on the JAX that it came with. Nothing else asks the version."""

import jax

_VERSION = jax.__version_info__[:2]

# The kernel for bfloat16 matrices can give a bfloat16 result, and not only a float32 one.
MULTIPLIES_INTO_BFLOAT16 = _VERSION >= (0, 11)
# The kernel for bfloat16 matrices also takes a single row.
MULTIPLIES_A_BFLOAT16_ROW = _VERSION >= (0, 12)
# XLA widens a whole array of bfloat16 to read or write one slice of it in a loop.
WIDENS_BFLOAT16_STACKS = _VERSION < (0, 11)
# XLA runs `x @ w.T` for one row as one fast loop, in any type, and on a layer inside its stack.
FUSES_ANY_TURNED_WEIGHT = _VERSION < (0, 11)
# XLA runs `x @ w.T` as that loop if a narrow `w` is an array of its own, and is not scaled.
FUSES_A_PLAIN_TURNED_WEIGHT = _VERSION >= (0, 12)
# In a loop, XLA fuses a row times a tiny matrix with its neighbours, as it does the reverse.
FUSES_A_ROW_TIMES_A_TINY_MATRIX = _VERSION >= (0, 11)
# XLA may copy what a loop is given for its steps, only to put an axis of size 1 elsewhere.
COPIES_STEPS_OF_ONE_ROW = _VERSION < (0, 11)
# XLA drops an `optimization_barrier` before it fuses. A call that it may not inline stays.
FUSES_ACROSS_BARRIERS = _VERSION < (0, 11)
# XLA's fastest kernel takes a left operand that is summed over its first axis.
READS_A_TURNED_LEFT_OPERAND = _VERSION >= (0, 11)
# XLA compiles a loop as one kernel at any size, with scatters and batches of tiny dots in it.
# Before, it must touch under 1 KiB. A tag can force more, but may then abort the process.
MAKES_LARGE_LOOPS_ONE_KERNEL = _VERSION >= (0, 12)
# A pivot that is NaN makes all of a Cholesky factor NaN, and not only what follows it.
FAILS_AT_A_NAN_PIVOT = _VERSION >= (0, 12)
# XLA's max pooling of a large array may skip a NaN.
POOLING_MAY_DROP_NANS = _VERSION < (0, 12)
# Before a large maximum or minimum, its arithmetic on 8-bit integers saturates and does not wrap.
SATURATES_BYTES = _VERSION < (0, 12)
# XLA has a radix sort for one array of integers, and a faster sort for several arrays.
SORTS_BY_DIGITS = _VERSION >= (0, 12)
# Up to this length, XLA's unstable sort is an insertion sort, which is stable.
ALWAYS_SORTED_STABLY = 16
# XLA widens bfloat16 to sort it, and so loses the payloads of its NaNs.
SORTS_BFLOAT16_AS_FLOAT32 = _VERSION < (0, 11)
