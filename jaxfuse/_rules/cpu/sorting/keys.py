"""Unsigned integers that are in the same order as the entries of an array.

Values travel as their bits, since XLA:CPU would widen a narrow float and lose a NaN's payload.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxfuse._base.compat import xla_cpu
from jaxfuse._graph.storing import stored

# XLA changes the NaNs of other 8-bit floats, in a different way in each version.
FLOATS = ("float8_e4m3fn", "bfloat16", "float16", "float32", "float64")
TYPES = (*FLOATS, "bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))


@dataclass(frozen=True)
class Code:
    """The keys of one of `TYPES`. Bits and keys both have 32 bits, or 64 if the type has."""

    dtype: np.dtype

    @property
    def width(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype.name in FLOATS

    def number(self, value: int) -> Any:
        return np.array(value, np.uint64 if self.width == 64 else np.uint32)

    @property
    def sign(self) -> Any:
        return self.number(1 << self.width - 1)

    @property
    def ones(self) -> Any:
        return self.number(2**self.width - 1)

    def bits(self, x: jax.Array) -> jax.Array:
        own = x if x.dtype == bool else lax.bitcast_convert_type(x, f"uint{self.width}")
        own = own.astype(self.sign.dtype)
        return self.as_rounded(own) if xla_cpu.SORTS_BFLOAT16_AS_FLOAT32 else own

    def as_rounded(self, bits: jax.Array) -> jax.Array:
        """Where XLA has widened a bfloat16 and rounds it back, a NaN keeps only its sign."""
        if self.dtype.name != "bfloat16":
            return bits
        return jnp.where(self._is_nan(bits), bits & self.sign | self._bits_of_number(np.nan), bits)

    def values(self, bits: jax.Array) -> jax.Array:
        if self.dtype == bool:
            return bits.astype(bool)
        return lax.bitcast_convert_type(bits.astype(f"uint{self.width}"), self.dtype)

    def by_bits(self, bits: jax.Array) -> jax.Array:
        """The order of `top_k`: -0.0 is below 0.0, and a NaN is at the end that its sign says."""
        if self.is_float:
            return bits ^ jnp.where(bits >= self.sign, self.ones, self.sign)
        return bits ^ self.sign if self.dtype.kind == "i" else bits

    def bits_of(self, keys: jax.Array) -> jax.Array:
        """The inverse of `by_bits`."""
        if self.is_float:
            return keys ^ jnp.where(keys >= self.sign, self.sign, self.ones)
        return self.by_bits(keys)

    def ascending(self, bits: jax.Array) -> jax.Array:
        """The order of `sort` and `argmax`: all zeros are equal, and all NaNs are largest."""
        if not self.is_float:
            return self.by_bits(bits)
        keys = jnp.where(self._is_zero(bits), self.sign, self.by_bits(bits))
        return jnp.where(self._is_nan(bits), self.ones, keys)

    def descending(self, bits: jax.Array) -> jax.Array:
        return self.ascending(bits) ^ self.ones

    def descending_from_nan(self, bits: jax.Array) -> jax.Array:
        """The order of `argmin`, for which a NaN wins too."""
        keys = self.descending(bits)
        return jnp.where(self._is_nan(bits), self.ones, keys) if self.is_float else keys

    def has_room_to_tag(self, count: int) -> bool:
        return not self.is_float or 2 * (self._largest + count) <= np.iinfo(self.sign.dtype).max

    def tagged(self, bits: jax.Array, places: Any, count: int) -> jax.Array:
        """Keys for a stable sort of `count` values, from which their bits can be had again.

        Only zeros and NaNs can be equal with different bits. The key of such a one is its place, in
        a range of its own. The two ranges fit where the payloads of NaNs were.
        """
        if not self.is_float:
            return self.by_bits(bits)
        size, places = self._magnitude(bits), jnp.asarray(places, bits.dtype)
        zeros, positive, nans = self._ranges(count)
        keys = jnp.where(bits >= self.sign, zeros - size, size + (positive - self.number(1)))
        keys = jnp.where(self._is_zero(bits), zeros + places, keys)
        return jnp.where(self._is_nan(bits), nans + places, keys)

    def untagged(
        self, keys: jax.Array, count: int, look_up: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        """The bits of `tagged` keys. `look_up` gives those that were at some places."""
        if not self.is_float:
            return self.bits_of(keys)
        zeros, positive, nans = self._ranges(count)
        places = keys - jnp.where(keys >= nans, nans, zeros)
        is_tag = places < self.number(count)
        bits = jnp.where(keys < zeros, zeros - keys | self.sign, keys - (positive - self.number(1)))
        found = look_up(jnp.where(is_tag, places, self.number(0)).astype(np.int32))
        return jnp.where(is_tag, found, bits)

    def is_unusual(self, bits: jax.Array) -> jax.Array:
        """Whether each is a zero or a NaN with other bits than 0.0 and NumPy's NaN have."""
        is_odd_nan = self._is_nan(bits) & (bits != self._bits_of_number(np.nan))
        return is_odd_nan | self._is_zero(bits) & (bits != 0)

    def _ranges(self, count: int) -> list[Any]:
        """Where the keys of zeros, of positive numbers and of NaNs start."""
        starts = self._largest, self._largest + count, 2 * self._largest + count
        return list(map(self.number, starts))

    @property
    def _largest(self) -> int:
        """The bits of the largest value that is no NaN."""
        has_infinity = np.isinf(np.array(np.inf).astype(self.dtype))
        return int(self._bits_of_number(np.inf if has_infinity else jnp.finfo(self.dtype).max))

    def _bits_of_number(self, value: Any) -> Any:
        return self.number(int(np.array(value, self.dtype).view(f"uint{self.width}")))

    def _magnitude(self, bits: jax.Array) -> jax.Array:
        return bits & (self.ones ^ self.sign)

    def _is_nan(self, bits: jax.Array) -> jax.Array:
        return self._magnitude(bits) > self.number(self._largest)

    def _is_zero(self, bits: jax.Array) -> jax.Array:
        return self._magnitude(bits) < self._least

    @functools.cached_property
    def _least(self) -> Any:
        """The bits of the least number that XLA tells from zero. It compares in at least 32 bits.

        It flushes subnormal numbers unless it is told not to, so the program tries one. LLVM may
        turn a comparison of the values themselves into one of their bits.
        """
        limits = np.finfo(np.float64 if self.width == 64 else np.float32)
        if not (normal := self._bits_of_number(limits.tiny)):
            return self.number(1)
        is_flushed = stored(jnp.asarray(np.finfo(np.float32).smallest_subnormal)) == 0
        return jnp.where(is_flushed, normal, self.number(1))
