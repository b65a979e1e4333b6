"""Functions of a matrix: the exponential and the square root."""

import functools
import math
from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.autodiff.api import jvp
from tracer.autodiff.custom import custom_jvp
from tracer.control_flow import builders
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT32, FLOAT64, complex_of
from tracer.core.graph import Type
from tracer.core.tracing import current_trace
from tracer.numpy.linalg.decompositions import matrices
from tracer.numpy.promotion import ArrayLike, promote
from tracer.primitives import solving
from tracer.primitives.solving import as_column, as_row, diagonal, identity, product
from tracer.scipy.linalg.decompositions import by_scipy
from tracer.scipy.linalg.solving import solve_sylvester

__all__ = ["expm", "expm_frechet", "sqrtm"]

# These degrees of Padé approximant take a norm of up to 0.95 to full precision (Higham, "The
# scaling and squaring method for the matrix exponential revisited", 2005). At that norm the
# denominator is diagonally dominant, so no row swap mixes entries of unlike scales.
_PADE_DEGREES = {FLOAT32: 5, FLOAT64: 7}
_GREATEST_NORM = 0.95
# Balancing need only bring the entries within a range in which halving loses none of them.
_BALANCING_SWEEPS = 2


def expm(A: ArrayLike, *, upper_triangular: bool = False, max_squarings: int = 16) -> Array:
    """Return the matrix exponential, by balancing, scaling and squaring a Padé approximant.

    It squares as often as it must, and needs neither hint.
    """
    given = a = matrices("expm", A)
    if a.dtype.kind == "c":
        return solving.from_embedded(expm(solving.embedded(a)))
    sweeps = []
    for _ in range(_BALANCING_SWEEPS):
        sweeps.append(_balancing_factors(prim.stop_gradient(a)))
        a = a * sweeps[-1]
    size = tnp.linalg.matrix_norm(prim.stop_gradient(a), ord=1, keepdims=True)
    needed = prim.ceil(prim.log(prim.maximum(size / _GREATEST_NORM, 1)) / math.log(2))
    halvings = prim.select(needed < math.inf, needed, 0)  # The result is NaN already.

    # The exponential is `x + diag(ones)`. A diagonal entry keeps its 1 apart, where that cannot
    # round away a slow rate, until it has decayed so far that `x` would cancel the 1.
    def goes_on(state: tuple[Array, ...]) -> Array:
        return tnp.any(state[2] > 0)

    def square(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, ones, left = state
        decayed = prim.select(diagonal(x) < -0.5, ones, 0)
        x, ones = x + _on_diagonal(decayed), ones - decayed
        squared = product(x, x) + x * (as_row(ones) + as_column(ones))
        return prim.select(left > 0, squared, x), ones, left - 1

    first = _pade_less_one(a * prim.pow(0.5, halvings), _PADE_DEGREES[a.dtype])
    state: tuple[Array, ...] = first, prim.full(a.shape[:-1], 1, a.dtype), halvings
    if current_trace() is not None:
        state = builders.while_loop(goes_on, square, state)
    else:  # A loop would be compiled for each shape.
        while goes_on(state):
            state = square(state)
    result = functools.reduce(prim.div, reversed(sweeps), state[0] + _on_diagonal(state[1]))
    return result.with_weak(given.weak)


def _on_diagonal(x: Array) -> Array:
    return identity(Type((x.shape[-1],) * 2, x.dtype)) * as_column(x)


def _balancing_factors(a: Array) -> Array:
    """Return the powers of two of a diagonal similarity that evens out rows and columns."""
    sizes, limits = prim.abs(a), np.finfo(a.dtype)
    rows, columns = (tnp.max(sizes, axis, initial=0) for axis in (-1, -2))
    is_usable = (prim.minimum(rows, columns) > 0) & (prim.maximum(rows, columns) < math.inf)
    rows, columns = (prim.log(prim.select(is_usable, x, 1)) for x in (rows, columns))
    # All lines move at once, so each goes half of its way.
    exponents = prim.round((rows - columns) / (4 * math.log(2)))
    reach = limits.maxexp // 2 - 2
    scales = prim.pow(2.0, prim.minimum(prim.maximum(exponents, -reach), reach))
    return as_row(scales) / as_column(scales)


def _pade_less_one(a: Array, degree: int) -> Array:
    """Return `p(a) / p(-a)` less the identity, for an odd degree."""
    powers = [identity(a.type), product(a, a)]
    while len(powers) <= degree // 2:
        powers.append(product(powers[-1], powers[1]))
    weights = [math.comb(degree, k) / math.perm(2 * degree, k) for k in range(degree + 1)]

    def part(first: int) -> Array:
        terms = [weight * power for weight, power in zip(weights[first::2], powers, strict=True)]
        return functools.reduce(prim.add, reversed(terms))

    even, odd = part(0), product(a, part(1))
    return tnp.linalg.solve(even - odd, 2 * odd)


def expm_frechet(A: ArrayLike, E: ArrayLike, *, compute_expm: bool = True) -> Any:
    """Return `expm(A)` and its derivative in the direction `E`, or the derivative alone."""
    a, direction = promote(A, E, inexact=True)
    both = jvp(expm, (a,), (direction,))
    return both if compute_expm else both[1]


def sqrtm(A: ArrayLike) -> Array:
    """Return the principal square root, which is always complex. LAPACK finds it on the host."""
    root: Array = _root(matrices("sqrtm", A))
    return root


@custom_jvp
def _root(a: Array) -> Array:
    return by_scipy("sqrtm", a, 1, dtype=complex_of(a.dtype))[0]


_root.defjvps(lambda change, root, _: solve_sylvester(root, root, change))
