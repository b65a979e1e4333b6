"""Krylov solvers of `A(x) == b`, where `A` is a matrix or a linear function of a pytree.

They stop once the residual's norm is at most `max(tol * norm(b), atol)`. Each gives `(x, info)`,
where `info` is 0 if that was reached, and otherwise positive. Derivatives are those of the exact
solution, found by one more solve. The methods are as in Saad's "Iterative methods for sparse
linear systems".
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer.autodiff.closures import linear_transpose
from tracer.autodiff.implicit import custom_linear_solve, custom_root
from tracer.control_flow.api import while_loop
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.dtypes import INT32
from tracer.core.errors import ShapeError
from tracer.flatten_util import ravel_pytree
from tracer.numpy.arguments import require_choice
from tracer.numpy.promotion import ArrayLike, as_inexact, cast
from tracer.scipy.linalg import solve_triangular
from tracer.transforms.inspection import eval_shape

__all__ = ["bicgstab", "cg", "gmres"]

_TOLERANCE = 1e-5

Operator = Callable[[Any], Any]
Method = Callable[[Operator, Operator, Any, Any, Array, Any], tuple[Any, Array, Array]]
"""`(A, M, b, x0, squared norm to reach, most steps) -> (x, residual's squared norm, steps)`"""


def cg(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    tol: ArrayLike = _TOLERANCE,
    atol: ArrayLike = 0.0,
    maxiter: ArrayLike = None,
    M: Any = None,
) -> tuple[Any, Array]:
    """Solve with a positive definite `A` by conjugate gradients. `M` approximates its inverse."""
    return _solve("cg", _conjugate_gradients, A, b, x0, tol, atol, maxiter, M)


def bicgstab(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    tol: ArrayLike = _TOLERANCE,
    atol: ArrayLike = 0.0,
    maxiter: ArrayLike = None,
    M: Any = None,
) -> tuple[Any, Array]:
    """Solve with any `A` by stabilised biconjugate gradients. `M` approximates its inverse."""
    return _solve("bicgstab", _biconjugate_gradients, A, b, x0, tol, atol, maxiter, M)


def gmres(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    tol: ArrayLike = _TOLERANCE,
    atol: ArrayLike = 0.0,
    restart: int = 20,
    maxiter: ArrayLike = None,
    M: Any = None,
    solve_method: str = "batched",
) -> tuple[Any, Array]:
    """Solve with any `A` by GMRES, in up to `maxiter` cycles of up to `restart` steps.

    `M` approximates the inverse of `A`. Both values of `solve_method` mean the same here.
    """
    require_choice("gmres", "solve_method", solve_method, ("batched", "incremental"))
    if operator.index(restart) < 1:
        raise ValueError(f"gmres needs a `restart` of 1 or more, got {restart}.")
    method = functools.partial(_restarted_minimal_residuals, restart)
    return _solve("gmres", method, A, b, x0, tol, atol, maxiter, M)


def _operator(name: str, given: Any) -> Operator:
    if callable(given):
        function: Operator = given
        return function
    matrix = tnp.asarray(given) if isinstance(given, np.ndarray | list) else given
    shape: Any = getattr(matrix, "shape", ())
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ShapeError(f"{name} needs a function or a square matrix, got the shape {shape}.")
    return lambda x: matrix @ x


def _solve(
    name: str, method: Method, A: Any, b: Any, x0: Any, tol: Any, atol: Any, maxiter: Any, M: Any
) -> tuple[Any, Array]:
    """Check the arguments, run `method`, and give its solution implicit derivatives."""
    product = _operator(name, A)
    inverse = (lambda r: r) if M is None else _operator(name, M)
    b = tree.map(lambda leaf: as_inexact(tnp.asarray(leaf)), b)
    types = eval_shape(product, b)
    for role, other in ("A(b)", types), ("x0", b if x0 is None else x0):
        shapes, found = (tree.map(np.shape, x) for x in (b, other))
        if found != shapes:
            raise ShapeError(
                f"{name} needs `{role}` with the shapes of `b`, {shapes}, got {found}."
            )
    b = tree.map(lambda x, y: cast(x, tnp.result_type(x, y.dtype)), b, types)
    most = 10 * sum(x.size for x in tree.leaves(b)) if maxiter is None else maxiter

    def solved(_: Any, start: Any) -> tuple[Any, Array]:
        return _run(method, product, inverse, b, start, tol, atol, most)

    def derivative(linear: Operator, change: Any) -> Any:
        # This starts from zero, and is as exact for its size as the solution is, or more so.
        relative = tnp.maximum(tol, tnp.fmin(atol / tnp.sqrt(_squared(b)), _TOLERANCE))

        def solver(precondition: Operator) -> Callable[[Operator, Any], Any]:
            return lambda f, y: _run(method, f, precondition, y, _zeros(y), relative, 0, most)[0]

        def transposed(r: Any) -> Any:
            return inverse(r) if M is None else linear_transpose(inverse, r)(r)[0]

        is_symmetric = name == "cg" and not tnp.iscomplexobj(tree.leaves(b))
        backward = None if is_symmetric else solver(transposed)
        return custom_linear_solve(linear, change, solver(inverse), backward, is_symmetric)

    def residual(x: Any) -> Any:
        return _plus(b, -1, product(x))

    x, info = custom_root(
        residual, _zeros(b) if x0 is None else _like(x0, b), solved, derivative, True
    )
    return x, info


@np.errstate(all="ignore")
def _run(
    method: Method, A: Operator, M: Operator, b: Any, x0: Any, tol: Any, atol: Any, most: Any
) -> tuple[Any, Array]:
    """Run `method` with `b` scaled to a largest element of 1, so that no square overflows."""
    peaks = [tnp.max(abs(leaf), initial=0) for leaf in tree.leaves(b)]
    peak = functools.reduce(tnp.maximum, peaks)
    scale = tnp.where(peak > 0, peak, 1)
    y = _like(tree.map(lambda leaf: leaf / scale, b), b)
    start = _like(tree.map(lambda leaf: tnp.where(peak > 0, leaf / scale, 0), x0), b)
    # Far below rounding, the recurrences would go on until they underflow and divide 0 by 0.
    least = max(float(np.finfo(leaf.dtype).eps) for leaf in tree.leaves(b)) ** 4
    goal = tnp.maximum(tnp.maximum(tol * tol * _squared(y), tnp.square(atol / scale)), least)
    x, squared, steps = method(A, lambda r: _like(M(r), r), y, start, goal, most)
    info = cast(tnp.where(squared <= goal, 0, tnp.maximum(steps, 1)), INT32)
    # No step is made from a residual that is not finite, but the start is then no solution.
    return _like(tree.map(lambda leaf: leaf * (scale + 0 * squared), x), b), info


def _like(x: Any, model: Any) -> Any:
    return tree.map(lambda leaf, other: tnp.asarray(leaf, other.dtype), x, model)


def _zeros(model: Any) -> Any:
    return tree.map(tnp.zeros_like, model)


def _dot(x: Any, y: Any) -> Array:
    products = tree.map(lambda a, b: tnp.sum(tnp.conj(a) * b), x, y)
    total: Array = functools.reduce(operator.add, tree.leaves(products))
    return total


def _squared(x: Any) -> Array:
    return tnp.real(_dot(x, x))


def _plus(x: Any, factor: ArrayLike, y: Any) -> Any:
    """Return `x + factor * y`, in the dtypes of `x`."""
    return _like(tree.map(lambda a, b: a + factor * b, x, y), x)


def _conjugate_gradients(
    A: Operator, M: Operator, b: Any, x0: Any, goal: Array, most: Any
) -> tuple[Any, Array, Array]:
    def step(state: Any) -> Any:
        x, r, direction, weight, _, steps = state
        image = A(direction)
        length = weight / _dot(direction, image)
        x, r = _plus(x, length, direction), _plus(r, -length, image)
        z = M(r)
        new_weight = _dot(r, z)
        return x, r, _plus(z, new_weight / weight, direction), new_weight, _squared(r), steps + 1

    r = _plus(b, -1, A(x0))
    z = M(r)
    start = x0, r, z, _dot(r, z), _squared(r), 0
    x, *_, squared, steps = while_loop(lambda s: (s[-2] > goal) & (s[-1] < most), step, start)
    return x, squared, steps


def _biconjugate_gradients(
    A: Operator, M: Operator, b: Any, x0: Any, goal: Array, most: Any
) -> tuple[Any, Array, Array]:
    def ratio(above: Array, below: Array) -> Array:
        return tnp.where(below == 0, 0, above / below)

    def step(state: Any) -> Any:
        x, r, shadow, direction, weight, _, steps = state
        forward = M(direction)
        image = A(forward)
        length = ratio(weight, _dot(shadow, image))
        half = _plus(r, -length, image)
        correction = M(half)
        change = A(correction)
        damping = ratio(_dot(change, half), _squared(change))
        x, r = _plus(_plus(x, length, forward), damping, correction), _plus(half, -damping, change)
        new_weight, squared = _dot(shadow, r), _squared(r)
        kept = ratio(new_weight, weight) * ratio(length, damping)
        direction = _plus(r, kept, _plus(direction, -damping, image))
        # At a breakdown nothing is kept, and the method starts again from this residual.
        shadow = tree.map(lambda new, old: tnp.where(kept == 0, new, old), r, shadow)
        return (
            x,
            r,
            shadow,
            direction,
            tnp.where(kept == 0, squared, new_weight),
            squared,
            steps + 1,
        )

    r = _plus(b, -1, A(x0))
    start = x0, r, r, r, _dot(r, r), _squared(r), 0
    x, *_, squared, steps = while_loop(lambda s: (s[-2] > goal) & (s[-1] < most), step, start)
    return x, squared, steps


def _restarted_minimal_residuals(
    restart: int, A: Operator, M: Operator, b: Any, x0: Any, goal: Array, most: Any
) -> tuple[Any, Array, Array]:
    """Precondition on the right, so that the residual which a cycle minimises is the true one."""
    target, unravel = ravel_pytree(b)

    def flat(function: Operator) -> Operator:
        return lambda vector: cast(ravel_pytree(function(unravel(vector)))[0], target.dtype)

    def at(x: Array, cycles: Any) -> Any:
        r = target - flat(A)(x)
        return x, r, _squared(r), cycles

    def cycle(state: Any) -> Any:
        x, r, _, cycles = state
        size = max(min(restart, len(target)), 1)
        step = _minimal_residual(flat(lambda v: A(M(v))), r, goal, size)
        return at(x + flat(M)(step), cycles + 1)

    start = at(ravel_pytree(x0)[0], 0)
    x, _, squared, cycles = while_loop(lambda s: (s[-2] > goal) & (s[-1] < most), cycle, start)
    return unravel(x), squared, cycles


def _minimal_residual(A: Operator, r: Array, goal: Array, size: int) -> Array:
    """Return the `x` that minimises `norm(r - A(x))` in a Krylov space of up to `size` dimensions.

    Arnoldi's method makes an orthonormal `basis`, and with it a Hessenberg matrix. Givens
    rotations, whose product is `q`, keep that matrix a `triangle`.
    """
    norm, places = tnp.sqrt(_squared(r)), tnp.arange(size + 1)

    def step(state: Any) -> Any:
        basis, q, triangle, _, k = state
        w, column = A(basis[k]), tnp.zeros(size + 1, r.dtype)
        for _ in range(2):  # One pass of Gram-Schmidt would lose orthogonality to rounding.
            overlaps = tnp.conj(basis) @ w
            w, column = w - overlaps @ basis, column + overlaps
        length, column = tnp.sqrt(_squared(w)), q @ column
        radius = tnp.hypot(abs(column[k]), length)
        # A singular `A` may add no dimension. This one then gets a weight of 0.
        cosine = tnp.where(radius > 0, column[k] / radius, 0)
        sine, radius = (tnp.where(radius > 0, x, 1) for x in (length / radius, radius))
        upper = tnp.conj(cosine) * q[k] + sine * q[k + 1]
        lower = cosine * q[k + 1] - sine * q[k]
        basis = basis.at[k + 1].set(tnp.where(length > 0, w / length, 0))
        triangle = triangle.at[:, k].set(tnp.where(places == k, radius, column)[:size])
        return basis, q.at[k].set(upper).at[k + 1].set(lower), triangle, norm * abs(lower[0]), k + 1

    def goes_on(state: Any) -> Any:
        return (tnp.square(state[-2]) > goal) & (state[-1] < size)

    basis = tnp.zeros((size + 1, len(r)), r.dtype).at[0].set(r / norm)
    start = basis, tnp.eye(size + 1, dtype=r.dtype), tnp.eye(size, dtype=r.dtype), norm, 0
    basis, q, triangle, _, count = while_loop(goes_on, step, start)
    weights = solve_triangular(triangle, tnp.where(places < count, norm * q[:, 0], 0)[:size])
    return weights @ basis[:size]
