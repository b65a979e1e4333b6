"""The elementwise functions of `lax` that NumPy lacks, or gives another meaning."""

import enum
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.autodiff.checkpoint import opaque
from tracer.autodiff.custom import custom_jvp
from tracer.core import dtypes, tree
from tracer.core.array import Array
from tracer.core.errors import DTypeError, ShapeError
from tracer.numpy.promotion import ArrayLike, as_bool, as_float, cast, operand, promote
from tracer.primitives.fast_path import at_once
from tracer.primitives.type_rules import ANY, describe

__all__ = [
    "RoundingMethod", "bitcast_convert_type", "clamp", "clz", "complex", "convert_element_type",
    "div", "integer_pow", "optimization_barrier", "population_count", "reduce_precision", "round",
    "rsqrt", "select", "select_n", "shift_right_arithmetic", "shift_right_logical", "sign",
    "stop_gradient",
]  # fmt: skip


class RoundingMethod(enum.IntEnum):
    """This says where `round` takes a half."""

    AWAY_FROM_ZERO = 0
    TO_NEAREST_EVEN = 1


def stop_gradient(x: Any) -> Any:
    """Return the tree `x`, whose leaves every derivative treats as constants."""
    return tree.map(lambda leaf: prim.stop_gradient(operand(leaf)), x)


def optimization_barrier(operand: Any, /) -> Any:
    """Return the tree as it is, but keep the compiler from rewriting or fusing across it."""
    leaves, structure = tree.flatten(operand)
    arrays = [tnp.asarray(leaf) for leaf in leaves]
    pairs = zip(opaque(arrays), arrays, strict=True)
    return structure.unflatten([y.with_weak(x.weak) for y, x in pairs])


def _numpy_select(pred: Any, on_true: Any, on_false: Any) -> Any:
    if not pred.shape == on_true.shape == on_false.shape:
        raise ValueError("NumPy would broadcast.")
    return np.where(pred, on_true, on_false)


def _choices(name: str, which: ArrayLike, cases: Sequence[ArrayLike]) -> tuple[Array, list[Array]]:
    """Return a selector and its cases, which may neither broadcast nor widen one another."""
    selector, *arrays = (operand(value, borrow=True) for value in (which, *cases))
    got = f"got {describe([x.type for x in (selector, *arrays)])}.\nUse `numpy.where`, which"
    if selector.dtype.kind in "fc" or len({x.dtype for x in arrays if not x.weak}) > 1:
        raise DTypeError(
            f"{name} needs a bool or an integer and cases of one dtype, {got} promotes."
        )
    if len({x.shape for x in arrays}) != 1 or selector.shape not in ((), arrays[0].shape):
        raise ShapeError(f"{name} needs operands of one shape, {got} broadcasts.")
    return selector, promote(*cases, borrow=len(cases) > 1)


@at_once(_numpy_select, 3, ANY, apart=(0, "b"))
def select(pred: ArrayLike, on_true: ArrayLike, on_false: ArrayLike) -> Array:
    """Return `on_true` where `pred` is not 0, and `on_false` elsewhere. `pred` may be a scalar."""
    condition, cases = _choices("select", pred, [on_true, on_false])
    return prim.select(as_bool(condition), *cases)


def select_n(which: ArrayLike, *cases: ArrayLike) -> Array:
    """Return the element of `cases[which]` at each place. Beyond the ends, it is the nearest."""
    index, (result, *others) = _choices("select_n", which, cases)
    for number, case in enumerate(others, 1):
        result = prim.select(tnp.greater_equal(index, number), case, result)
    return result


def clamp(min: ArrayLike, x: ArrayLike, max: ArrayLike) -> Array:
    """Return `x` limited to a range. At either end, it has no gradient."""
    low, values, high = promote(min, x, max)
    raised = prim.select((values <= low) | (low != low), low, values)
    return prim.select((raised >= high) | (high != high), high, raised)


def complex(x: ArrayLike, y: ArrayLike) -> Array:
    """Return the complex numbers that have these real and imaginary parts."""
    return prim.make_complex(*promote(x, y, floating=True))


def div(x: ArrayLike, y: ArrayLike) -> Array:
    """Return `x / y`. A quotient of integers is an integer, rounded towards zero."""
    a, b = promote(x, y)
    return tnp.divide(a, b) if a.dtype.kind in "fc" else (a - tnp.fmod(a, b)) // b


def integer_pow(x: ArrayLike, y: int) -> Array:
    """Return `x ** y` for a Python integer `y`, by multiplying."""
    return tnp.power(x, operator.index(y))


def rsqrt(x: ArrayLike) -> Array:
    """Return `1 / sqrt(x)`."""
    return 1 / tnp.sqrt(x)


def sign(x: ArrayLike) -> Array:
    """Return -1 or 1, or `x` itself if that is NaN or a zero of either sign."""
    values = operand(x, borrow=True)
    signs = tnp.sign(values)
    return prim.copysign(signs, prim.stop_gradient(values)) if values.dtype.kind == "f" else signs


def round(x: ArrayLike, rounding_method: int = RoundingMethod.AWAY_FROM_ZERO) -> Array:
    """Return the nearest whole number. Unlike in NumPy, a half goes away from zero by default."""
    values = prim.stop_gradient(as_float(x))
    if RoundingMethod(rounding_method) is RoundingMethod.TO_NEAREST_EVEN:
        return prim.round(values)
    # Half itself would carry the float just below a half up to 1.
    nearly_half = 0.5 - float(np.finfo(values.dtype).epsneg) / 2
    return prim.trunc(values + prim.copysign(nearly_half, values))


def _bits_as(name: str, kind: str, x: Array) -> Array:
    """Return the bits of an integer as one of the same width, which is signed for the kind "i"."""
    if x.dtype.kind not in "iu":
        raise DTypeError(f"{name} needs integers, got {x.type}.\nConvert with `.astype(int)`.")
    return prim.bitcast(x, np.dtype(f"{kind}{x.dtype.itemsize}"))


def _shift_right(name: str, kind: str, x: ArrayLike, y: ArrayLike) -> Array:
    a, b = promote(x, y)
    shifted = prim.shift_right(_bits_as(name, kind, a), _bits_as(name, kind, b))
    return prim.bitcast(shifted, a.dtype).with_weak(a.weak)


def shift_right_logical(x: ArrayLike, y: ArrayLike) -> Array:
    """Shift the bits of `x` to the right, and fill with zeros."""
    return _shift_right("shift_right_logical", "u", x, y)


def shift_right_arithmetic(x: ArrayLike, y: ArrayLike) -> Array:
    """Shift the bits of `x` to the right, and fill with copies of the highest."""
    return _shift_right("shift_right_arithmetic", "i", x, y)


def population_count(x: ArrayLike) -> Array:
    """Return how many bits are set, in two's complement."""
    values = operand(x, borrow=True)
    return cast(tnp.bitwise_count(_bits_as("population_count", "u", values)), values.dtype)


def clz(x: ArrayLike) -> Array:
    """Return how many zeros stand before the highest bit that is set."""
    values = operand(x, borrow=True)
    bits = _bits_as("clz", "u", values)
    for power in range(values.dtype.itemsize.bit_length() + 2):
        bits |= bits >> (1 << power)
    return cast(tnp.bitwise_count(~bits), values.dtype)


def convert_element_type(operand: ArrayLike, new_dtype: Any) -> Array:
    """Return the values converted to another dtype."""
    return tnp.astype(operand, new_dtype)


def bitcast_convert_type(operand: ArrayLike, new_dtype: Any) -> Array:
    """Return the bits as another dtype. The parts of a wider one lie along a last axis."""
    x, dtype = tnp.asarray(operand), dtypes.canonical(new_dtype)
    if dtypes.BOOL in (x.dtype, dtype):
        raise DTypeError(f"bitcast_convert_type needs numbers, got {x.type} and {dtype}.")
    narrow, wide = sorted([x.dtype.itemsize, dtype.itemsize])
    if narrow < wide:
        whole, part = np.dtype(f"u{wide}"), np.dtype(f"u{narrow}")
        shifts = prim.iota(wide // narrow, whole) * (8 * narrow)
        if x.dtype.itemsize == wide:
            x = cast(prim.bitcast(x, whole)[..., None] >> shifts, part)
        elif x.shape[-1:] == shifts.shape:
            x = prim.reduce_sum(cast(prim.bitcast(x, part), whole) << shifts, (x.ndim - 1,))
        else:
            raise ShapeError(
                f"bitcast_convert_type needs a last axis of {len(shifts)} to make {dtype}, got "
                f"{x.type}."
            )
    return prim.bitcast(x, dtype).with_weak(False)


def reduce_precision(operand: ArrayLike, exponent_bits: int, mantissa_bits: int) -> Array:
    """Round to a narrower float that has no subnormal numbers. The derivative is 1."""
    if operator.index(exponent_bits) < 1 or operator.index(mantissa_bits) < 0:
        raise ValueError(
            "reduce_precision needs at least 1 exponent bit and 0 mantissa bits, got "
            f"{exponent_bits} and {mantissa_bits}."
        )
    rounded: Array = _narrowed(as_float(tnp.asarray(operand)), exponent_bits, mantissa_bits)
    return rounded


@functools.partial(custom_jvp, nondiff_argnums=(1, 2))
def _narrowed(x: Array, exponent_bits: int, mantissa_bits: int) -> Array:
    info, y = np.finfo(x.dtype), x
    if (dropped := info.nmant - mantissa_bits) > 0:
        bits = prim.bitcast(x, np.dtype(f"u{x.dtype.itemsize}"))
        bits += ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1)  # A tie goes to the even one.
        y = prim.bitcast(bits >> dropped << dropped, x.dtype)
    if exponent_bits < info.nexp:
        reach = 2 ** (exponent_bits - 1)
        size = prim.select(abs(y) < 2.0 ** (2 - reach), 0, abs(y))
        y = prim.copysign(prim.select(size >= 2.0**reach, math.inf, size), y)
    return prim.select(tnp.isnan(x), x, y).with_weak(x.weak)


_narrowed.defjvp(lambda e, m, primals, tangents: (_narrowed(primals[0], e, m), tangents[0]))
