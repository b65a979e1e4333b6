"""Eigenvalues of any square matrix, which LAPACK finds on the host.

As in JAX the results are always complex, since no value may decide a dtype.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from tracer import primitives as prim
from tracer.algorithms.sort import take_along
from tracer.autodiff.custom import custom_jvp
from tracer.control_flow.callbacks import pure_callback
from tracer.core.array import Array
from tracer.core.dtypes import complex_of
from tracer.core.graph import NumpyArray, Type
from tracer.core.primitive import Rule
from tracer.numpy import reductions
from tracer.numpy.linalg.decompositions import matrices
from tracer.numpy.linalg.solving import solve
from tracer.numpy.promotion import ArrayLike, cast
from tracer.primitives.solving import as_column, as_row, diagonal, identity, product, where_finite
from tracer.transforms.inspection import ShapeDtypeStruct

__all__ = ["EigResult", "eig", "eigvals"]


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


def on_host(factorise: Rule, a: Array, types: list[Type]) -> list[Array]:
    """Have a function of NumPy's stacks of matrices factorise `a`, even in compiled code."""
    likes = [ShapeDtypeStruct(*type) for type in types]
    results = pure_callback(where_finite, likes, factorise, a, vmap_method="expand_dims")
    return [x.with_weak(a.weak) for x in results]


def _values(a: NumpyArray) -> list[NumpyArray]:
    return [np.linalg.eigvals(a).astype(complex_of(a.dtype))]


def _values_and_vectors(a: NumpyArray) -> list[NumpyArray]:
    return [x.astype(complex_of(a.dtype)) for x in np.linalg.eig(a)]


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _eigen(vectors: bool, a: Array) -> list[Array]:
    types = [Type(shape, complex_of(a.dtype)) for shape in (a.shape[:-1], a.shape)]
    return on_host(_values_and_vectors if vectors else _values, a, types[: 1 + vectors])


@_eigen.defjvp
def _eigen_jvp(vectors: bool, primals: Any, tangents: Any) -> Any:
    """In the basis of the eigenvectors, the diagonal moves the values and the rest turns them."""
    values, v = _eigen(True, *primals)
    if not v.size:
        return ([values, v][: 1 + vectors],) * 2
    change = solve(v, product(cast(tangents[0], v.dtype, v.weak), v))
    if not vectors:
        return [values], [diagonal(change)]
    is_own = identity(v.type) == 1
    gaps = prim.select(is_own, 1, as_row(values) - as_column(values))
    moved = product(v, prim.select(is_own, 0, change) / gaps)
    # LAPACK gives each vector a length of 1, and makes its greatest element real.
    greatest = reductions.argmax(abs(v), -2, keepdims=True)
    turn = prim.imag(take_along(moved, greatest, v.ndim - 2) / take_along(v, greatest, v.ndim - 2))
    stretch = reductions.sum(prim.real(prim.conj(v) * moved), -2, keepdims=True)
    return [values, v], [diagonal(change), moved - v * prim.make_complex(stretch, turn)]


def eig(a: ArrayLike) -> EigResult:
    """Return the eigenvalues, in no set order, and eigenvectors of length 1 as columns."""
    return EigResult(*_eigen(True, matrices("eig", a)))


def eigvals(a: ArrayLike) -> Array:
    """Return the eigenvalues, in no set order."""
    values: Array = _eigen(False, matrices("eigvals", a))[0]
    return values
