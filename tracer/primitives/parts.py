"""The parts of complex numbers. Each of these is linear over the reals.

Their transposes follow JAX: a cotangent `c` of `z` stands for the change `real(c * dz)`, with no
conjugate. So whatever is linear over the complex numbers has its plain transpose.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer.core.array import Array
from tracer.core.dtypes import complex_of, real_of
from tracer.core.graph import NumpyArray, Type
from tracer.primitives.elementwise import Elementwise, Operand, neg
from tracer.primitives.type_rules import FLOATS
from tracer.primitives.views import zeros


class _Changing(Elementwise):
    """This gives real results for complex operands, or complex results for real ones."""

    def __call__(self, *operands: Operand, **params: Any) -> Array:
        weak = all(x.weak for x in operands if isinstance(x, Array))
        return self._bind(*operands).with_weak(weak)

    def _infer(self, *operands: Type, **params: Any) -> Type:
        shape, dtype = super()._infer(*operands)
        return Type(shape, real_of(dtype) if dtype.kind == "c" else complex_of(dtype))


def _joined_values(re: NumpyArray, im: NumpyArray) -> NumpyArray:
    result = np.empty(re.shape, complex_of(re.dtype))
    result.real, result.imag = re, im
    return result


def _transpose_complex(cotangent: Any, operands: Sequence[Any]) -> list[Any]:
    return [cotangent.scaled(part, keeps_zeros=True) for part in (real, lambda c: neg(imag(c)))]


def _complex_jvp(primals: Sequence[Array], tangents: Sequence[Array | None]) -> tuple[Array, Array]:
    parts = [zeros(primals[0].type) if t is None else t for t in tangents]
    return make_complex(*primals), make_complex(*parts)


real_p: Elementwise = _Changing(
    "real",
    lambda z: z.real.copy(),
    "c",
    lambda t, z, y: real_p(t),
    transpose=lambda c, _: [c.scaled(lambda y: make_complex(y, 0), keeps_zeros=True)],
)
imag_p: Elementwise = _Changing(
    "imag",
    lambda z: z.imag.copy(),
    "c",
    lambda t, z, y: imag_p(t),
    transpose=lambda c, _: [c.scaled(lambda y: make_complex(0, neg(y)), keeps_zeros=True)],
)
make_complex: Elementwise = _Changing(
    "complex", _joined_values, FLOATS, transpose=_transpose_complex
)
make_complex.jvp = _complex_jvp


def real(x: Array) -> Array:
    """Return the real part of any array."""
    return real_p(x) if x.dtype.kind == "c" else x


def imag(x: Array) -> Array:
    """Return the imaginary part of any array."""
    return imag_p(x) if x.dtype.kind == "c" else zeros(x.type).with_weak(x.weak)


def conj(x: Array) -> Array:
    """Return the conjugate of any array."""
    return make_complex(real_p(x), neg(imag_p(x))) if x.dtype.kind == "c" else x


def by_parts(function: Callable[[Array], Array], x: Array) -> Array:
    """Apply a function of real arrays to each part of `x`, which may have only one."""
    return make_complex(*map(function, parts_of(x))) if x.dtype.kind == "c" else function(x)


def parts_of(x: Array) -> list[Array]:
    """Return the real and the imaginary part, or a real array alone."""
    return [real_p(x), imag_p(x)] if x.dtype.kind == "c" else [x]
