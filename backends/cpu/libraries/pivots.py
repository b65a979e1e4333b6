"""Choosing pivots and swapping rows, in one matrix or in each lane of a group."""

from tracer.core.dtypes import INT32, INT64

from ...codegen.kernel_ir import Operand, Value
from .lapack import Lapack, Matrix


def largest_from(k: Lapack, a: Matrix, row: Value, column: Value) -> Value:
    """The first row from this one on whose element in `column` is the largest, as an int32."""
    best = k.variable(k.splat(k.convert(row, INT32), a.lanes))
    largest = k.variable(abs(a[row, column]))
    with k.between(row + 1, a.shape[0]) as i:
        size = abs(a[i, column])
        is_larger = size > largest.get()
        best.set(k.select(is_larger, k.convert(i, INT32), best.get()))
        largest.set(k.select(is_larger, size, largest.get()))
    return best.get()


def set_pivot(k: Lapack, pivots: Value, row: Value, other: Value) -> None:
    k.store(_place(k, pivots, row), k.splat(k.convert(other, INT32), k.lanes))


def pivot_of(k: Lapack, pivots: Value, row: Value) -> Value:
    return k.load(_place(k, pivots, row), INT32, k.lanes)


def _place(k: Lapack, pivots: Value, row: Value) -> Value:
    return k.offset(pivots, row, INT32.itemsize * k.lanes)


def swap(k: Lapack, a: Matrix, row: Value, other: Value) -> None:
    """`other` may be a user's pivot, so one that is out of range reaches no memory."""
    rows, columns = a.shape
    if other.lanes == 1:
        other = k.convert(other, INT64)
        other = k.select((other >= 0) & (other < rows), other, row)
        with k.loop(columns) as column:
            a[row, column], a[other, column] = a[other, column], a[row, column]
        return
    own = k.convert(row, INT32)
    with k.when(k.any(other.differs(own))):
        first = k.select(k.any(other < own), 0, row + 1)
        with k.loop(columns) as column:
            old = a[row, column]
            new = k.variable(old)
            with k.between(first, rows) as i:
                is_chosen, found = other.equals(k.convert(i, INT32)), a[i, column]
                a[i, column] = k.select(is_chosen, old, found)
                new.set(k.select(is_chosen, found, new.get()))
            a[row, column] = new.get()


def apply_pivots(
    k: Lapack, pivots: Value, a: Matrix, first: Operand, end: Operand, backwards: bool = False
) -> None:
    """Those of the rows from `first` to `end`."""
    with k.loop(k.cast(end) - first) as step:
        row = k.cast(end) - 1 - step if backwards else step + first
        swap(k, a, row, pivot_of(k, pivots, row))
