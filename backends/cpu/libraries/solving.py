"""Solving with triangles and pivots. Many right-hand sides are shared out as panels."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from tracer.core.dtypes import INT32
from tracer.core.graph import Type

from ...codegen.builder import Variable
from ...codegen.kernel_ir import Value
from ...loop_ir.steps import Job
from ...runtime import thread_pool
from ..runtime import jobs
from . import matrices, panels
from .interleaving import each_group
from .matrices import LIBRARY, Builder, Matrix, Method, apply_pivots

# These are crossovers between the methods, measured with AVX-512.
_MOST_ALONE = 64  # multiplications, for plain loops over one matrix
_MOST_IN_GROUPS, _MOST_SIDES_IN_GROUPS = 32, 6  # rows and right-hand sides, for interleaving
# For one right-hand side BLAS wins from 128 rows, but up to this many by too little to load SciPy.
_LONGEST_COLUMN = 256
_LEAST_SHARE = 2**19  # multiplications that are worth a thread
_FEW_MATRICES = 4  # The threads share out a larger stack, and not its matrices' panels.

Steps = Callable[..., None]
"""`steps(k, x, *system)` overwrites right-hand sides with their solution."""


def check_diagonal(k: Builder, a: Matrix, is_good: Variable) -> None:
    """Clear the flag unless the diagonal is finite and has no zero."""
    with k.loop(a.shape[0]) as i:
        size = abs(a[i, i])
        is_good.set(is_good.get() & (size > 0) & (size < math.inf))


def _solving_job(generate: Callable[..., None], b: Type, triangles: int, *options: bool) -> Job:
    """Choose the method and the number of shares, by the shape of the right-hand sides."""
    *stack, n, columns = b.shape
    products, lanes = n * n * columns, matrices.lanes_for_stack(b)
    work = triangles * (n * (n + columns) + products / 12) + 50
    method, shares, room = Method(), 1, 0
    if not triangles:
        work = 4 * n * columns
    elif lanes > 1 and n <= _MOST_IN_GROUPS and columns <= _MOST_SIDES_IN_GROUPS:
        method, room = Method(lanes), n * (n + 1 + 2 * columns) * lanes
    elif columns == 1 and n > _LONGEST_COLUMN:
        method = LIBRARY
    elif products > _MOST_ALONE:
        method = Method(panel=matrices.panel_for(b.dtype, columns))
        shares = min(-(-columns // method.width), products // _LEAST_SHARE, jobs.most_chunks(work))
        shares = max(shares, 1) if math.prod(stack) <= _FEW_MATRICES else 1
        room = n * method.width * min(shares, thread_pool.thread_count())
    sizes, options = [n, columns, shares], (*options, shares > 1)
    return matrices.job(generate, b, sizes, *options, work=work, workspace=room, method=method)


def triangular_solve_job(a: Type, b: Type, lower: bool, unit: bool, transposed: bool) -> Job:
    return _solving_job(_triangular_solve, b, 1, lower, unit, transposed)


def _triangular_solve(k: Builder, lower: bool, unit: bool, transposed: bool, shared: bool) -> None:
    def steps(k: Builder, x: Matrix, triangle: Value) -> None:
        _substitute(k, triangle, x, lower, unit, transposed)

    with each_group(k, 3, [k.dtype] * 2, [k.dtype]) as (*sizes, triangle, b, x, room):
        _solve_by(k, steps, shared, [*sizes, b, x, room, triangle], is_checked=not unit)


def solve_job(a: Type, factors: Type, pivots: Type, b: Type, transposed: bool) -> Job:
    return _solving_job(_solve, b, 2, transposed)


def _solve(k: Builder, transposed: bool, shared: bool) -> None:
    def steps(k: Builder, x: Matrix, factors: Value, pivots: Value) -> None:
        if not transposed:
            apply_pivots(k, pivots, x, 0, x.shape[0])
        # In rows, the factors are transposed: U is the lower triangle.
        for is_u in (transposed, not transposed):
            _substitute(k, factors, x, is_u, not is_u, not transposed)
        if transposed:
            apply_pivots(k, pivots, x, 0, x.shape[0], backwards=True)

    operands = [None, k.dtype, INT32, k.dtype]
    with each_group(k, 3, operands, [k.dtype]) as (*sizes, _, factors, pivots, b, x, room):
        _solve_by(k, steps, shared, [*sizes, b, x, room, factors, pivots], is_checked=True)


def swap_rows_job(pivots: Type, b: Type, transposed: bool) -> Job:
    return _solving_job(_swap_rows, b, 0, transposed)


def _swap_rows(k: Builder, transposed: bool, shared: bool) -> None:
    def steps(k: Builder, x: Matrix, pivots: Value) -> None:
        apply_pivots(k, pivots, x, 0, x.shape[0], transposed)

    with each_group(k, 3, [INT32, k.dtype], [k.dtype]) as (*sizes, pivots, b, x, room):
        _solve_by(k, steps, shared, [*sizes, b, x, room, pivots], is_checked=False)


def _solve_by(
    k: Builder, steps: Steps, shared: bool, given: Sequence[Value], is_checked: bool
) -> None:
    """Run `steps` on a copy of `b`. If it `is_checked`, a singular system gives NaN."""
    n, columns, shares, b, result, _, *system = given
    x = k.by_rows(result, n, columns)
    with k.or_nan(x) as is_good:
        if k.method.width <= 1:
            k.copy(k.by_rows(b, 1, n * columns), k.by_rows(result, 1, n * columns))
            steps(k, k.by_rows(result, n, 1) if k.method.width else x, *system)
        elif shared:
            k.share_out(shares, partial(_solve_share, steps=steps), *given)
        else:
            _solve_share(k, k.cast(0), *given, steps=steps, shared=False)
        if is_checked:
            check_diagonal(k, k.by_rows(system[0], n, n), is_good)


def _solve_share(
    k: Builder, share: Value, *given: Value, steps: Steps, shared: bool = True
) -> None:
    """Solve for one share of the columns, a panel at a time."""
    n, columns, shares, b, x, room, *system = given
    width, (*_, thread) = k.method.width, k.parameters
    panel = panels.panel_at(k, k.offset(room, thread * n * shared, width * k.dtype.itemsize), n)
    count = (columns + (width - 1)) / width
    with k.between(share * count / shares, (share + 1) * count / shares) as number:
        first = number * width
        source, target = [k.by_rows(start, n, columns).corner(0, first) for start in (b, x)]
        panels.pack(k, source, k.least(columns - first, width), panel)
        steps(k, panel, *system)
        panels.unpack(k, panel, target, k.least(columns - first, width))


def _substitute(
    k: Builder, triangle: Value, x: Matrix, lower: bool, unit: bool, transposed: bool
) -> None:
    """Overwrite `x` with the solution, for one triangle of a matrix or for its transpose."""
    n, columns = map(k.cast, x.shape)
    if k.method.calls_library:  # It sees a row-major matrix as its transpose.
        options = "LU"[lower], "TN"[transposed], "NU"[unit]
        return k.invoke("trsv", *options, n, k.by_rows(triangle, n, n), x.start, 1)
    a = k.by_columns(triangle, n, n) if transposed else k.by_rows(triangle, n, n)
    if lower == transposed:
        a, x = a.upside_down().T.upside_down().T, x.upside_down()
    if k.method.width:
        return panels.substitute(k, a, x, n, unit)
    with k.loop(n) as i, k.loop(columns) as column:
        total = k.variable(x[i, column])
        with k.loop(i) as j:
            total.set(total.get() - a[i, j] * x[j, column])
        x[i, column] = total.get() if unit else total.get() / a[i, i]
