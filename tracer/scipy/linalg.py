"""SciPy's linear algebra, on stacks of matrices.

Arrays never change and failures give NaN, so `overwrite_*` and `check_finite` make no difference.
"""

import functools
import math

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.control_flow import builders
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT32, FLOAT64, INT32
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import Type
from tracer.core.tracing import current_trace
from tracer.numpy.arguments import require_choice
from tracer.numpy.linalg.decompositions import matrices, on_columns, system
from tracer.numpy.promotion import ArrayLike, operand, promote
from tracer.primitives import factorisations, solving
from tracer.primitives.solving import as_column, as_row, diagonal, flipped, identity, product

__all__ = [
    "block_diag",
    "cho_factor",
    "cho_solve",
    "cholesky",
    "expm",
    "lu_factor",
    "lu_solve",
    "solve",
    "solve_triangular",
]

_TRANSPOSES = {0: False, "N": False, 1: True, "T": True, 2: True, "C": True}
_CONJUGATED = (2, "C")
_DEFINITE = ("pos", "positive definite")
_SYMMETRIC = ("sym", "symmetric")
_HERMITIAN = ("her", "hermitian")
_TRIANGULAR = ("lower triangular", "upper triangular")
# These degrees of Padé approximant take a norm of up to 0.95 to full precision (Higham, "The
# scaling and squaring method for the matrix exponential revisited", 2005). At that norm the
# denominator is diagonally dominant, so no row swap mixes entries of unlike scales.
_PADE_DEGREES = {FLOAT32: 5, FLOAT64: 7}
_GREATEST_NORM = 0.95
# Balancing need only bring the entries within a range in which halving loses none of them.
_BALANCING_SWEEPS = 2


def _is_transposed(name: str, trans: int | str) -> bool:
    require_choice(name, "trans", trans, _TRANSPOSES)
    return _TRANSPOSES[trans]


def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """Solve with one triangle of `a`, or with that triangle's transpose."""
    x, y = system("solve_triangular", a, b)
    x = prim.conj(x) if trans in _CONJUGATED else x
    options = {"lower": bool(lower), "unit": bool(unit_diagonal)}
    options["transposed"] = _is_transposed("solve_triangular", trans)
    return on_columns(lambda columns: solving.triangular_solve(x, columns, **options), y)


def cholesky(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Array:
    """Return Cholesky's factor, which unlike NumPy's is the upper one by default."""
    return tnp.linalg.cholesky(a, upper=not lower)


def cho_factor(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, bool]:
    """Return Cholesky's factor and `lower`, which is the pair that `cho_solve` takes."""
    return cholesky(a, lower), lower


def cho_solve(
    c_and_lower: tuple[ArrayLike, bool],
    b: ArrayLike,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """Solve with a positive definite matrix, given its factor and whether that is the lower one."""
    return _cho_solve(c_and_lower[0], b, bool(c_and_lower[1]))


def _cho_solve(c: ArrayLike, b: ArrayLike, lower: bool) -> Array:
    factor, y = system("cho_solve", c, b)

    def solved(columns: Array) -> Array:
        for transposed in not lower, lower:
            matrix = prim.conj(factor) if transposed else factor
            columns = solving.triangular_solve(matrix, columns, lower=lower, transposed=transposed)
        return columns

    return on_columns(solved, y)


def lu_factor(
    a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, Array]:
    """Return L and U in one matrix, and for each row in turn the row that it was swapped with."""
    factors, pivots = factorisations.lu(matrices("lu_factor", a))
    return flipped(factors), pivots


def lu_solve(
    lu_and_piv: tuple[ArrayLike, ArrayLike],
    b: ArrayLike,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """Solve with a matrix or its transpose, given what `lu_factor` makes of it."""
    return _lu_solve(lu_and_piv[0], lu_and_piv[1], b, trans)


def _lu_solve(lu: ArrayLike, piv: ArrayLike, b: ArrayLike, trans: int) -> Array:
    (factors, y), given = system("lu_solve", lu, b), operand(piv, borrow=True)
    if given.shape != factors.shape[:-1] or given.dtype.kind not in "iu":
        error = DTypeError if given.shape == factors.shape[:-1] else ShapeError
        raise error(f"lu_solve needs an integer for each row of {factors.type}, got {given.type}.")
    factors = prim.conj(factors) if trans in _CONJUGATED else factors
    pivots, transposed = prim.convert(given, INT32), _is_transposed("lu_solve", trans)

    def solved(x: Array) -> Array:
        x = x if transposed else solving.swap_rows(pivots, x)
        for is_l in (not transposed, transposed):
            x = solving.triangular_solve(factors, x, lower=is_l, unit=is_l, transposed=transposed)
        return solving.swap_rows(pivots, x, transposed=True) if transposed else x

    return on_columns(solved, y)


def solve(
    a: ArrayLike,
    b: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Array:
    """Solve `a @ x = b` for `x`. Of a symmetric or definite `a`, one triangle is read."""
    kinds = (None, "gen", "general", *_SYMMETRIC, *_HERMITIAN, *_DEFINITE, *_TRIANGULAR)
    require_choice("solve", "assume_a", assume_a, kinds)
    x, y = system("solve", a, b)
    if assume_a in _TRIANGULAR:
        return solve_triangular(x, y, int(transposed), lower=assume_a == "lower triangular")
    if assume_a in _DEFINITE:
        return cho_solve(cho_factor(prim.conj(x) if transposed else x, lower), y)
    if assume_a in _HERMITIAN:
        x = solving.symmetric(x if lower else solving.adjoint(x))
    elif assume_a in _SYMMETRIC:
        x = x if lower else flipped(x)
        x = tnp.tril(x) + flipped(tnp.tril(x, -1))
    return tnp.linalg.solve(flipped(x) if transposed else x, y)


def expm(A: ArrayLike) -> Array:
    """Return the matrix exponential, by balancing, scaling and squaring a Padé approximant."""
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


def block_diag(*arrs: ArrayLike) -> Array:
    """Return the matrices along the diagonal of one, among zeros. A vector is a row."""
    blocks = [tnp.atleast_2d(x) for x in promote(*arrs or [np.zeros((1, 0))], borrow=False)]
    stack = np.broadcast_shapes(*[x.shape[:-2] for x in blocks])
    before, after, zeros, rows = 0, sum(x.shape[-1] for x in blocks), (0,) * (len(stack) + 1), []
    for block in blocks:
        after -= block.shape[-1]
        whole = prim.broadcast_to(block, (*stack, *block.shape[-2:]))
        rows.append(prim.pad(whole, (*zeros, before), (*zeros, after)))
        before += block.shape[-1]
    return prim.concatenate(rows, len(stack))
