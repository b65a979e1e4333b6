"""Truncated remainders, common divisors and counting bits."""

import numpy as np

from tracer import primitives as prim
from tracer.control_flow.api import while_loop
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.errors import DTypeError
from tracer.eager.fast_path import at_once
from tracer.numpy.elementwise import remainder
from tracer.numpy.promotion import ArrayLike, cast, promote
from tracer.numpy.shapes import broadcast_arrays
from tracer.transforms.vmap import vmap

__all__ = ["bitwise_count", "fmod", "gcd", "lcm"]


@at_once(np.fmod, 2, "iuf")
def fmod(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The remainder that has the sign of `x1`, as in C."""
    x, y = promote(x1, x2)
    if x.dtype.kind == "f":
        return prim.copysign(prim.remainder(prim.abs(x), prim.abs(y)), x)
    floored = remainder(x, y)
    return prim.select((floored != 0) & ((x < 0) != (y < 0)), floored - y, floored)


def _integers(name: str, *values: ArrayLike) -> list[Array]:
    operands = promote(*values)
    if operands[0].dtype.kind not in "iu":
        raise DTypeError(
            f"{name} needs integers, got operands that meet in {operands[0].dtype}.\n"
            "Convert them with `.astype(int)`."
        )
    return operands


def _magnitude(x: Array) -> Array:
    """`abs(x)` without a sign bit, so that the least integer has one too."""
    return cast(prim.abs(x), np.dtype(f"u{x.dtype.itemsize}"))


def _euclid(x: Array, y: Array) -> Array:
    divisor: Array = while_loop(
        lambda pair: pair[1] != 0, lambda pair: (pair[1], pair[0] % pair[1]), (x, y)
    )[0]
    return divisor


def _common_divisor(x: Array, y: Array) -> Array:
    # Batching the loop, unlike looping over whole arrays, lets each element stop when it is done.
    x, y = broadcast_arrays(_magnitude(x), _magnitude(y))
    return prim.reshape(vmap(_euclid)(*[prim.reshape(z, (z.size,)) for z in (x, y)]), x.shape)


@at_once(np.gcd, 2, "iu")
def gcd(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The greatest common divisor."""
    x, y = _integers("gcd", x1, x2)
    return cast(_common_divisor(x, y), x.dtype, x.weak)


@at_once(np.lcm, 2, "iu")
def lcm(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The least common multiple."""
    x, y = _integers("lcm", x1, x2)
    multiple = _magnitude(x) // prim.maximum(_common_divisor(x, y), 1) * _magnitude(y)
    return cast(multiple, x.dtype, x.weak)


@at_once(np.bitwise_count, 1, "iu")
def bitwise_count(x: ArrayLike, /) -> Array:
    """How many bits of `abs(x)` are set."""
    word = _magnitude(*_integers("bitwise_count", x))
    bits = word.dtype.itemsize * 8
    ones = 2**bits - 1
    # Fields of 2, 4 and then 8 bits come to hold their counts, and a product sums the last.
    word -= (word >> 1) & (ones // 3)
    word = (word & (ones // 5)) + ((word >> 2) & (ones // 5))
    word = (word + (word >> 4)) & (ones // 17)
    return cast((word * (ones // 255)) >> (bits - 8), dtypes.UINT8)
