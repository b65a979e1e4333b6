"""LU and Cholesky.

Tiny matrices take plain loops, side by side if there are several, and larger ones take panels. The
largest are cut into blocks for LAPACK and our own threads, by their shapes alone, so that any
number of threads gives the same bits. LAPACK sees a row-major matrix as its transpose.
"""

from collections.abc import Callable

from tracer.core.dtypes import INT32, INT64
from tracer.core.graph import Type

from ...codegen.builder import Variable
from ...codegen.kernel_ir import POINTER, Value
from ...loop_ir.steps import Job
from . import lapack, matrices, panels
from .interleaving import each_group
from .matrices import LIBRARY, Builder, Matrix, Method, job, lanes_for_stack, panel_for
from .solving import check_diagonal

# These are the greatest orders for each method, measured with AVX-512. Panels take one thread, and
# cannot be interrupted, but up to this order they are quicker than blocks on two threads.
_MOST_ALONE = 6
_MOST_IN_GROUPS = 24
_MOST_IN_PANELS = 1024
_BLOCK = 128


def _factorising_job(generate: Callable[[Builder], None], a: Type, triangles: int) -> Job:
    """Choose the method by the order of the matrices, and by how many there are."""
    n, lanes = a.shape[-1], lanes_for_stack(a)
    if n <= (_MOST_IN_GROUPS if lanes > 1 else _MOST_ALONE):
        method, room = Method(lanes), n * (2 * n + 1) * lanes
    elif n <= _MOST_IN_PANELS:
        method = Method(panel=panel_for(a.dtype, n))
        room = n * method.width
    else:
        method, room = LIBRARY, 2 * n
    work = triangles * n * n * (4 + n / 24) + 50
    return job(generate, a, [n], work=work, workspace=room, method=method)


def lu_job(a: Type) -> Job:
    return _factorising_job(_lu, a, 2)


def _lu(k: Builder) -> None:
    """Write LU with partial pivoting. A matrix that is not finite gives NaN and no swaps."""
    with each_group(k, 1, [k.dtype], [k.dtype, INT32]) as (n, given, result, pivots, room):
        a, factors = k.by_rows(given, n, n), k.by_columns(result, n, n)
        with k.or_nan(factors) as is_finite:
            if k.method.width:
                panels.lu(k, a, factors, pivots, room, is_finite)
            elif k.method.calls_library:
                k.copy(a, factors, is_finite)
                with k.when(is_finite.get()):
                    _lu_by_blocks(k, factors, pivots, room)
            else:
                k.copy(a, factors, is_finite)
                with k.loop(n) as row:
                    matrices.set_pivot(k, pivots, row, _eliminate(k, factors, row))
            with k.when(k.any(~is_finite.get()), rarely=True), k.loop(n) as row:
                own, other = k.convert(row, INT32), matrices.pivot_of(k, pivots, row)
                matrices.set_pivot(k, pivots, row, k.select(is_finite.get(), other, own))


def _blocks(size: Value) -> Value:
    return (size + (_BLOCK - 1)) / _BLOCK


def _lu_by_blocks(k: Builder, a: Matrix, pivots: Value, room: Value) -> None:
    n = k.cast(a.shape[0])
    with k.loop(_blocks(n)) as block:
        first = block * _BLOCK
        width = k.least(n - first, _BLOCK)
        # A zero pivot is no failure yet, and the factorisation goes on past it.
        k.succeeds("getrf", n - first, width, a.corner(first, first), room)
        k.leave_if(k.share_out(_blocks(n), _eliminate_in_block, a.start, n, first, width, room))
        with k.loop(width) as row:  # LAPACK's pivots count from 1, at the block's first row.
            other = k.load(k.offset(room, row, lapack.integer().itemsize), lapack.integer())
            matrices.set_pivot(k, pivots, first + row, first + k.convert(other, INT64) - 1)


def _eliminate_in_block(
    k: Builder, block: Value, start: Value, n: Value, first: Value, width: Value, pivots: Value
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


def _eliminate(k: Builder, a: Matrix, j: Value) -> Value:
    """Take one step of Gaussian elimination, and return the row that is swapped with `j`."""
    n = a.shape[0]
    best = matrices.largest_from(k, a, j, j)
    matrices.swap(k, a, j, best)
    pivot = a[j, j]
    pivot = k.select(pivot.equals(0), 1, pivot)  # Only zeros lie below a zero.
    with k.between(j + 1, n) as i:
        a[i, j] = factor = a[i, j] / pivot
        with k.between(j + 1, n) as column:
            a[i, column] -= factor * a[j, column]
    return best


def cholesky_job(a: Type) -> Job:
    return _factorising_job(_cholesky, a, 1)


def _cholesky(k: Builder) -> None:
    """Write Cholesky. A matrix that is not positive definite gives NaN."""
    with each_group(k, 1, [k.dtype], [k.dtype]) as (n, given, result, room):
        a, factor, size = k.by_rows(given, n, n), k.by_rows(result, n, n), k.dtype.itemsize
        with k.or_nan(factor) as is_good:
            if k.method.width:
                k.call("memset", result, k.c_int(0), n * n * size, result=POINTER)
                panels.cholesky(k, a, factor, room)
            elif k.method.calls_library:
                with k.loop(n) as i:
                    kept, cleared = (i + 1) * size, (n - i - 1) * size
                    k.call("memcpy", factor.address(i, 0), a.address(i, 0), kept, result=POINTER)
                    k.call("memset", factor.address(i, i + 1), k.c_int(0), cleared, result=POINTER)
                _cholesky_by_blocks(k, factor.T, is_good)
            else:
                _cholesky_by_loops(k, a, factor)
            # NaN or an infinity anywhere in a row reaches its diagonal.
            check_diagonal(k, factor, is_good)


def _cholesky_by_blocks(k: Builder, u: Matrix, is_good: Variable) -> None:
    n = k.cast(u.shape[0])
    with k.loop(_blocks(n)) as block:
        first = block * _BLOCK
        is_good.set(k.succeeds("potrf", "U", k.least(n - first, _BLOCK), u.corner(first, first)))
        k.leave_if(~is_good.get())
        for task in (_scale_block, _update_block):
            later = _blocks(n) - block - 1
            k.leave_if(k.share_out(later, task, u.address(first, first), n, n - first))


def _later_block(
    k: Builder, block: Value, corner: Value, n: Value, left: Value
) -> tuple[Matrix, Value, Value]:
    """Return what is `left` to factorise, and a later block's first column and width in that."""
    column = (block + 1) * _BLOCK
    return k.by_columns(corner, n, left), column, k.least(left - column, _BLOCK)


def _scale_block(k: Builder, *place: Value) -> None:
    u, column, count = _later_block(k, *place)
    k.invoke("trsm", *"LUTN", _BLOCK, count, 1.0, u, u.corner(0, column))


def _update_block(k: Builder, *place: Value) -> None:
    u, column, count = _later_block(k, *place)
    top, others, above = u.corner(0, column), u.corner(0, _BLOCK), u.corner(_BLOCK, column)
    k.invoke("gemm", *"TN", column - _BLOCK, count, _BLOCK, -1.0, others, top, 1.0, above)
    k.invoke("syrk", *"UT", count, _BLOCK, -1.0, top, 1.0, u.corner(column, column))


def _cholesky_by_loops(k: Builder, a: Matrix, factor: Matrix) -> None:
    def rest(i: Value, j: Value) -> Value:
        total = k.variable(a[i, j])
        with k.loop(j) as column:
            total.set(total.get() - factor[i, column] * factor[j, column])
        return total.get()

    with k.loop(a.shape[0]) as i:
        with k.loop(i) as j:
            factor[i, j], factor[j, i] = rest(i, j) / factor[j, j], 0
        factor[i, i] = k.operate("sqrt", rest(i, i))
