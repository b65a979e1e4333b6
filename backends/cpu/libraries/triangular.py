"""LU, Cholesky, and solving with their triangles.

LAPACK sees a row-major matrix as its transpose. Tiny matrices take plain loops, since a call of
LAPACK costs more than their arithmetic. Large ones are cut into blocks for our own threads, by
their shapes alone, so that any number of threads gives the same bits.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from tracer.core.dtypes import INT32, INT64
from tracer.core.graph import Type

from ...builder import Variable
from ...kernel import POINTER, Value
from ...steps import Job
from ..runtime.jobs import each_item
from .lapack import Lapack, Matrix, job

_TINY_ORDER = 8
_TINY_SOLVE = 256
"""The most elements of a matrix, times its right-hand sides."""
_BLOCK = 128
# Right-hand sides get one more share for each block of them, if it has this many multiplications.
_LEAST_SHARE = 2**20
_MOST_SHARES = 64


def _work(order: int, columns: float) -> float:
    """Of solving for so many columns with one triangle."""
    return order * (order + columns) * 4 + order * order * columns / 12 + 50


def lu_job(a: Type) -> Job:
    n = a.shape[-1]
    return job(_lu, a, [n], work=_work(n, n), workspace=2 * n, is_tiny=n <= _TINY_ORDER)


def _lu(k: Lapack) -> None:
    with each_item(k, 1, 3) as (n, given, result, pivots, workspace):
        a = k.by_columns(result, n, n)

        def set_pivot(row: Value, other: Value) -> None:
            k.store(k.offset(pivots, row, INT32.itemsize), k.convert(other, INT32))

        with k.or_nan(a) as is_finite:
            k.copy(k.by_rows(given, n, n), a, is_finite)
            with k.when(is_finite.get()):
                if k.is_tiny:
                    with k.loop(n) as row:
                        set_pivot(row, _eliminate(k, a, row))
                else:
                    _lu_by_blocks(k, a, workspace)
                    with k.loop(n) as row:
                        place = k.offset(workspace, row, k.integer.itemsize)
                        within = k.convert(k.load(place, k.integer), INT64) - 1
                        set_pivot(row, row - row % _BLOCK + within)
            with k.otherwise(), k.loop(n) as row:
                set_pivot(row, row)


def _blocks(size: Value) -> Value:
    return (size + (_BLOCK - 1)) / _BLOCK


def _lu_by_blocks(k: Lapack, a: Matrix, pivots: Value) -> None:
    """Each block's pivots count from 1 at its own first row."""
    n = k.cast(a.shape[0])
    with k.loop(_blocks(n)) as block:
        first = block * _BLOCK
        own, width = k.offset(pivots, first, k.integer.itemsize), k.least(n - first, _BLOCK)
        # A zero pivot is no failure yet, and the factorisation goes on past it.
        k.succeeds("getrf", n - first, width, a.corner(first, first), own)
        k.share_out(_blocks(n), _eliminate_in_block, a.start, n, first, width, own)


def _eliminate_in_block(
    k: Lapack, block: Value, start: Value, n: Value, first: Value, width: Value, pivots: Value
) -> None:
    """Do to a block of columns what has been done to the panel at `first`."""
    a, column = k.by_columns(start, n, n), block * _BLOCK
    count, top, rest = k.least(n - column, _BLOCK), a.corner(first, column), first + width
    with k.when(column.differs(first)):
        k.invoke("laswp", count, top, 1, width, pivots, 1)
    with k.when(column > first):
        k.invoke("trsm", *"LLNU", width, count, 1.0, a.corner(first, first), top)
        left, below = a.corner(rest, first), a.corner(rest, column)
        k.invoke("gemm", *"NN", n - rest, count, width, -1.0, left, top, 1.0, below)


def _eliminate(k: Lapack, a: Matrix, j: Value) -> Value:
    """One step of Gaussian elimination. Gives the row that it has swapped with row `j`."""
    n = a.shape[0]
    best, largest = k.variable(j), k.variable(abs(a[j, j]))
    with k.between(j + 1, n) as i:
        size = abs(a[i, j])
        is_larger = size > largest.get()
        best.set(k.select(is_larger, i, best.get()))
        largest.set(k.select(is_larger, size, largest.get()))
    _swap(k, a, j, best.get())
    pivot = a[j, j]
    with k.when(pivot.differs(0)), k.between(j + 1, n) as i:
        a[i, j] = factor = a[i, j] / pivot
        with k.between(j + 1, n) as column:
            a[i, column] -= factor * a[j, column]
    return best.get()


def _swap(k: Lapack, a: Matrix, row: Value, other: Value) -> None:
    with k.loop(a.shape[1]) as column:
        a[row, column], a[other, column] = a[other, column], a[row, column]


def cholesky_job(a: Type) -> Job:
    n = a.shape[-1]
    return job(_cholesky, a, [n], work=_work(n, n) / 2, is_tiny=n <= _TINY_ORDER)


def _cholesky(k: Lapack) -> None:
    with each_item(k, 1, 2) as (n, given, result, _):
        a, factor = k.by_rows(given, n, n), k.by_rows(result, n, n)
        with k.or_nan(factor) as is_good:
            if k.is_tiny:
                _cholesky_by_loops(k, a, factor)
            else:
                with k.loop(n) as i:
                    kept, cleared = (i + 1) * k.dtype.itemsize, (n - i - 1) * k.dtype.itemsize
                    k.call("memcpy", factor.address(i, 0), a.address(i, 0), kept, result=POINTER)
                    k.call("memset", factor.address(i, i + 1), k.c_int(0), cleared, result=POINTER)
                _cholesky_by_blocks(k, factor.T, is_good)
            # NaN or an infinity anywhere in a row reaches its diagonal.
            _check_diagonal(k, factor, is_good)


def _cholesky_by_blocks(k: Lapack, u: Matrix, is_good: Variable) -> None:
    n = k.cast(u.shape[0])
    with k.loop(_blocks(n)) as block:
        first = block * _BLOCK
        is_good.set(k.succeeds("potrf", "U", k.least(n - first, _BLOCK), u.corner(first, first)))
        k.leave_if(~is_good.get())
        for task in (_scale_block, _update_block):
            k.share_out(_blocks(n) - block - 1, task, u.address(first, first), n, n - first)


def _later_block(
    k: Lapack, block: Value, corner: Value, n: Value, left: Value
) -> tuple[Matrix, Value, Value]:
    """What is `left` to factorise, and a later block's first column and width within that."""
    column = (block + 1) * _BLOCK
    return k.by_columns(corner, n, left), column, k.least(left - column, _BLOCK)


def _scale_block(k: Lapack, *place: Value) -> None:
    u, column, count = _later_block(k, *place)
    k.invoke("trsm", *"LUTN", _BLOCK, count, 1.0, u, u.corner(0, column))


def _update_block(k: Lapack, *place: Value) -> None:
    u, column, count = _later_block(k, *place)
    top, others, above = u.corner(0, column), u.corner(0, _BLOCK), u.corner(_BLOCK, column)
    k.invoke("gemm", *"TN", column - _BLOCK, count, _BLOCK, -1.0, others, top, 1.0, above)
    k.invoke("syrk", *"UT", count, _BLOCK, -1.0, top, 1.0, u.corner(column, column))


def _cholesky_by_loops(k: Lapack, a: Matrix, factor: Matrix) -> None:
    def rest(i: Value, j: Value) -> Value:
        total = k.variable(a[i, j])
        with k.loop(j) as column:
            total.set(total.get() - factor[i, column] * factor[j, column])
        return total.get()

    with k.loop(a.shape[0]) as i:
        with k.loop(i) as j:
            factor[i, j], factor[j, i] = rest(i, j) / factor[j, j], 0
        factor[i, i] = k.operate("sqrt", rest(i, i))


def _check_diagonal(k: Lapack, a: Matrix, is_good: Variable) -> None:
    with k.loop(a.shape[0]) as i:
        size = abs(a[i, i])
        is_good.set(is_good.get() & (size > 0) & (size < math.inf))


def _solving_job(generate: Callable[..., None], b: Type, triangles: int, *options: bool) -> Job:
    n, columns = b.shape[-2:]
    work, is_tiny = triangles * _work(n, columns), n * n * columns <= _TINY_SOLVE
    return job(generate, b, [n, columns], *options, columns == 1, work=work, is_tiny=is_tiny)


def triangular_solve_job(a: Type, b: Type, lower: bool, unit: bool, transposed: bool) -> Job:
    return _solving_job(_triangular_solve, b, 1, lower, unit, transposed)


def _triangular_solve(k: Lapack, lower: bool, unit: bool, transposed: bool, single: bool) -> None:
    with each_item(k, 2, 3) as (n, columns, triangle, given, result, _):
        a, x = k.by_rows(triangle, n, n), _right_sides(k, given, result, n, columns)
        with k.or_nan(x) as is_good:
            _substitute(k, a, x, lower, unit, transposed, single)
            if not unit:
                _check_diagonal(k, a, is_good)


def solve_job(a: Type, factors: Type, pivots: Type, b: Type, transposed: bool) -> Job:
    return _solving_job(_solve, b, 2, transposed)


def _solve(k: Lapack, transposed: bool, single: bool) -> None:
    with each_item(k, 2, 5) as (n, columns, _, factors, pivots, given, result, _):
        # In rows, the factors are transposed: U is the lower triangle.
        a, x = k.by_rows(factors, n, n), _right_sides(k, given, result, n, columns)
        with k.or_nan(x) as is_good:
            if not transposed:
                _apply_pivots(k, pivots, x, transposed)
            for is_u in (transposed, not transposed):
                _substitute(k, a, x, is_u, not is_u, not transposed, single)
            if transposed:
                _apply_pivots(k, pivots, x, transposed)
            _check_diagonal(k, a, is_good)


def swap_rows_job(pivots: Type, b: Type, transposed: bool) -> Job:
    n, columns = b.shape[-2:]
    return job(_swap_rows, b, [n, columns], transposed, work=4 * n * columns, is_tiny=True)


def _swap_rows(k: Lapack, transposed: bool) -> None:
    with each_item(k, 2, 3) as (n, columns, pivots, given, result, _):
        _apply_pivots(k, pivots, _right_sides(k, given, result, n, columns), transposed)


def _right_sides(k: Lapack, given: Value, result: Value, n: Value, columns: Value) -> Matrix:
    k.call("memcpy", result, given, n * columns * k.dtype.itemsize, result=POINTER)
    return k.by_rows(result, n, columns)


def _apply_pivots(k: Lapack, pivots: Value, x: Matrix, backwards: bool) -> None:
    n = k.cast(x.shape[0])
    with k.loop(n) as step:
        row = n - 1 - step if backwards else step
        other = k.convert(k.load(k.offset(pivots, row, INT32.itemsize), INT32), INT64)
        # The pivots may be a user's, so one that is out of range must reach no memory.
        _swap(k, x, row, k.select((other >= 0) & (other < n), other, row))


def _substitute(
    k: Lapack, a: Matrix, x: Matrix, lower: bool, unit: bool, transposed: bool, single: bool
) -> None:
    """Overwrite `x` with the solution, for a triangle of `a` or for that triangle's transpose."""
    n, columns = map(k.cast, x.shape)
    triangle, diagonal = "U" if lower else "L", "U" if unit else "N"
    if k.is_tiny:
        matrix = a.T if transposed else a

        def row(step: Value) -> Value:
            return step if lower != transposed else n - 1 - step

        with k.loop(n) as step, k.loop(columns) as column:
            i = row(step)
            total = k.variable(x[i, column])
            with k.loop(step) as earlier:
                total.set(total.get() - matrix[i, row(earlier)] * x[row(earlier), column])
            x[i, column] = total.get() if unit else total.get() / matrix[i, i]
    elif single:
        k.invoke("trsv", triangle, "N" if transposed else "T", diagonal, n, a, x.start, 1)
    else:
        most = k.least(k.least(columns / _BLOCK, n * n * columns / _LEAST_SHARE), _MOST_SHARES - 1)
        task = partial(_substitute_share, options=("R", triangle, "NT"[transposed], diagonal))
        k.share_out(most + 1, task, most + 1, n, columns, a.start, x.start)


def _substitute_share(k: Lapack, share: Value, *given: Value, options: Sequence[str]) -> None:
    shares, n, columns, a, x = given
    first, end = share * columns / shares, (share + 1) * columns / shares
    own = k.by_rows(x, n, columns).corner(0, first)
    k.invoke("trsm", *options, end - first, n, 1.0, k.by_rows(a, n, n), own)
