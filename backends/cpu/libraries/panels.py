"""Substitution, LU and Cholesky on panels: some columns of a matrix, packed as rows of vectors.

The algorithms are left-looking: nearly all of the work takes multiples of earlier rows from a
register tile. They are 1.2 to 5 times as quick as OpenBLAS 0.3 on one thread, with AVX-512.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tracer.core.dtypes import INT32

from ...codegen.builder import Variable
from ...codegen.kernel_ir import Operand, Value
from .interleaving import interleave, separate
from .matrices import Builder, Matrix, apply_pivots, largest_from, set_pivot, swap


def panel_at(k: Builder, start: Value, rows: Value) -> Matrix:
    vectors, lanes = k.method.panel
    return Matrix(k, start, (rows, vectors), (vectors, 1), lanes)


def _elements(k: Builder, panel: Matrix) -> Matrix:
    return k.by_rows(panel.start, panel.shape[0], k.method.width)


def _row(k: Builder, panel: Matrix, i: Value) -> list[Value]:
    return [panel[i, vector] for vector in range(k.method.panel[0])]


def _set_row(panel: Matrix, i: Value, row: Sequence[Value]) -> None:
    for vector, value in enumerate(row):
        panel[i, vector] = value


def _distances(k: Builder, panel: Matrix, column: Value) -> list[Value]:
    """Return how far each lane of a row lies to the right of `column`."""
    lanes = panel.lanes
    numbers = [tuple(range(first, first + lanes)) for first in range(0, k.method.width, lanes)]
    return [k.constant(x, INT32, lanes) - k.convert(column, INT32) for x in numbers]


def _places(k: Builder, panel: Matrix, a: Matrix, width: Value) -> Iterator[tuple[Value, ...]]:
    """Yield each vector's address in the panel and in `a`, and a mask of the lanes that exist."""
    masks = [distance < 0 for distance in _distances(k, panel, width)]
    with k.loop(panel.shape[0]) as i:
        for vector, mask in enumerate(masks):
            yield panel.address(i, vector), a.address(i, vector * panel.lanes), mask


def pack(k: Builder, a: Matrix, width: Value, panel: Matrix, flag: Variable | None = None) -> None:
    """Copy the first columns of `a`, and clear the flag on meeting NaN or an infinity."""
    poison = k.variable(k.constant(0, k.dtype, panel.lanes))
    for place, source, mask in _places(k, panel, a, width):
        vector = k.load(source, k.dtype, panel.lanes, mask)
        k.store(place, vector)
        if flag is not None:
            poison.set(k.select(abs(vector) < math.inf, poison.get(), 1))
    if flag is not None:
        flag.set(flag.get() & ~k.any(poison.get() > 0))


def unpack(k: Builder, panel: Matrix, a: Matrix, width: Value) -> None:
    for place, target, mask in _places(k, panel, a, width):
        k.store(target, k.load(place, k.dtype, panel.lanes), mask)


def _transpose(k: Builder, move: Callable[..., None], rows: Matrix, panel: Matrix) -> None:
    """Apply `interleave` or `separate` between some rows and the columns of a panel."""
    count, length = rows.shape
    with k.loop((k.cast(count) + (panel.lanes - 1)) / panel.lanes) as vector:
        first = vector * panel.lanes
        given = rows.address(first, 0), rows.strides[0], count - first, length
        move(k, k.dtype, panel.lanes, *given, panel.address(0, vector), k.method.width)


def _tiles(k: Builder, first: Operand, end: Value) -> Iterator[list[Value]]:
    """Loop over the rows from `first` to `end`: the remainder one by one, and then in tiles."""
    height = 8 if k.method.panel[0] == 1 else 4
    rest = (end - first) & (height - 1)
    with k.loop(rest) as i:
        yield [i + first]
    with k.loop((end - first) / height) as tile:
        top = tile * height + (rest + first)
        yield [top + i for i in range(height)]


def _less_multiple(
    k: Builder, row: Sequence[Value], factor: Value, other: Sequence[Value]
) -> list[Value]:
    negated = -k.splat(factor, row[0].lanes)
    return [k.fma(negated, y, x) for x, y in zip(row, other, strict=True)]


def _reduced(
    k: Builder, a: Matrix, panel: Matrix, rows: Sequence[Value], first: Operand, end: Value
) -> list[list[Value]]:
    """Return `panel[rows] - a[rows, first:end] @ panel[first:end]`."""
    totals = [[k.variable(x) for x in _row(k, panel, i)] for i in rows]
    with k.between(k.cast(first), end) as j:
        earlier = _row(k, panel, j)
        for i, own in zip(rows, totals, strict=True):
            row = _less_multiple(k, [x.get() for x in own], a[i, j], earlier)
            for total, value in zip(own, row, strict=True):
                total.set(value)
    return [[x.get() for x in own] for own in totals]


def _divided(k: Builder, x: Value, divisor: Value) -> Value:
    """Divide, for a vector by the reciprocal, scaled so that a subnormal's does not overflow."""
    if x.lanes == 1:
        return x / divisor
    limits = np.finfo(k.dtype)
    scale = k.select(abs(divisor) < float(limits.tiny), k.constant(2.0**limits.nmant, k.dtype), 1)
    return x * scale * (1 / (divisor * scale))


def substitute(k: Builder, a: Matrix, panel: Matrix, count: Value, unit: bool) -> None:
    """Solve for the first `count` rows, with the lower triangle of `a`."""
    for rows in _tiles(k, 0, count):
        solved: list[list[Value]] = []
        for i, row in zip(rows, _reduced(k, a, panel, rows, 0, rows[0]), strict=True):
            for j, earlier in zip(rows, solved, strict=False):
                row = _less_multiple(k, row, a[i, j], earlier)
            if not unit:
                row = [_divided(k, x, a[i, i]) for x in row]
            _set_row(panel, i, row)
            solved.append(row)


def _update(k: Builder, a: Matrix, panel: Matrix, first: Value, end: Value) -> None:
    """Take the rows before `first`, which are solved, from the rest."""
    for rows in _tiles(k, first, end):
        for i, row in zip(rows, _reduced(k, a, panel, rows, 0, first), strict=True):
            _set_row(panel, i, row)


@contextmanager
def _each_panel(k: Builder, n: Value) -> Iterator[tuple[Value, Value]]:
    """Loop over each panel's first column and end. The narrow one is first, with least work."""
    width = k.method.width
    count = (n + (width - 1)) / width
    with k.loop(count) as number:
        end = n - (count - 1 - number) * width
        yield end - k.least(end, width), end


def lu(k: Builder, a: Matrix, factors: Matrix, pivots: Value, room: Value, flag: Variable) -> None:
    """Factorise the row-major `a` into column-major `factors`. The flag is as in `pack`."""
    n = k.cast(a.shape[0])
    panel = panel_at(k, room, n)
    with _each_panel(k, n) as (first, end):
        pack(k, a.corner(0, first), end - first, panel, flag)
        apply_pivots(k, pivots, panel, 0, first)
        substitute(k, factors, panel, first, unit=True)
        _update(k, factors, panel, first, n)
        with k.between(first, end) as j:
            set_pivot(k, pivots, j, _eliminate(k, panel, j, j - first))
        _transpose(k, separate, k.by_rows(factors.address(0, first), end - first, n), panel)
        with k.loop(first) as column:
            apply_pivots(k, pivots, k.by_rows(factors.address(0, column), n, 1), first, end)


def _eliminate(k: Builder, panel: Matrix, row: Value, column: Value) -> Value:
    """Take one step of Gaussian elimination, and return the row that is swapped with `row`."""
    elements = _elements(k, panel)
    best = largest_from(k, elements, row, column)
    swap(k, panel, row, best)
    pivot, distances = elements[row, column], _distances(k, panel, column)
    top = [k.select(d > 0, x, 0) for d, x in zip(distances, _row(k, panel, row), strict=True)]
    is_own = [d.equals(0) for d in distances]
    with k.when(pivot.differs(0)), k.between(row + 1, panel.shape[0]) as i:
        factor = elements[i, column] / pivot
        new = zip(is_own, _less_multiple(k, _row(k, panel, i), factor, top), strict=True)
        _set_row(panel, i, [k.select(own, factor, x) for own, x in new])
    return best


def cholesky(k: Builder, a: Matrix, factor: Matrix, room: Value) -> None:
    """Fill `factor`, which starts as zeros. A panel holds some of its rows as columns."""
    n = k.cast(a.shape[0])
    panel = panel_at(k, room, n)
    with _each_panel(k, n) as (first, end):

        def rows_of(matrix: Matrix) -> Matrix:
            return Matrix(k, matrix.address(first, 0), (end - first, end), matrix.strides)

        own = _elements(k, panel).T.corner(-first, 0)
        _transpose(k, interleave, rows_of(a), panel)
        substitute(k, factor, panel, first, unit=False)
        _update(k, own, panel, first, end)
        with k.between(first, end) as i:
            (row,) = _reduced(k, own, panel, [i], first, i)
            _set_row(panel, i, row)
            root = k.operate("sqrt", own[i, i])
            for vector, distance in enumerate(_distances(k, panel, i - first)):
                on_the_left = k.select(distance.equals(0), root, 0)
                panel[i, vector] = k.select(distance > 0, row[vector] * (1 / root), on_the_left)
        _transpose(k, separate, rows_of(factor), panel)
