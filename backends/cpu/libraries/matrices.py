"""Writing native routines on matrices: views, row swaps, calls of LAPACK, and the job for each.

A routine serves every size, so it is compiled once in a process, and programs import it by name.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tracer.core.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from tracer.core.graph import Type

from ...codegen.builder import Variable
from ...codegen.host import current_target
from ...codegen.kernel_ir import POINTER, Module, Operand, Value
from ...loop_ir.steps import Job
from ...runtime import thread_pool
from ...runtime.executable import runtime_symbols
from ...runtime.routine import WORD, Routine
from ..runtime import jobs
from . import lapack


class Method(NamedTuple):
    """A routine's algorithm. By default it takes plain loops over one matrix at a time."""

    lanes: int = 1  # how many matrices are interleaved, side by side in a vector
    panel: tuple[int, int] = (0, 0)  # the vectors in a row of a panel, and their lanes
    calls_library: bool = False

    @property
    def width(self) -> int:
        return math.prod(self.panel)


LIBRARY = Method(calls_library=True)


def lanes_for_stack(matrices: Type) -> int:
    """Return a vector's lanes if there are matrices to fill half of them, and otherwise 1."""
    lanes = current_target().vector_bytes // matrices.dtype.itemsize
    return lanes if math.prod(matrices.shape[:-2]) >= max(2, lanes // 2) else 1


def panel_for(dtype: DType, columns: int) -> tuple[int, int]:
    """Return the vectors in a panel's row, so that a tile fits the registers, and their lanes."""
    target = current_target()
    lanes = target.vector_bytes // dtype.itemsize
    most = 4 if target.registers > 16 else 2 + target.has_fma
    return min(most, -(-columns // lanes)), lanes if columns > 1 else 1


@dataclass
class Matrix:
    """A strided view of numbers in memory, or of vectors. The strides count such elements."""

    k: Builder
    start: Value
    shape: tuple[Operand, Operand]
    strides: tuple[Operand, Operand]
    lanes: int = 1

    @property
    def T(self) -> Matrix:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def upside_down(self) -> Matrix:
        down, across = self.strides
        return replace(self, start=self.address(self.shape[0] - 1, 0), strides=(-down, across))

    def address(self, row: Operand, column: Operand) -> Value:
        k, (down, across) = self.k, self.strides
        count = k.cast(row) * down + k.cast(column) * across
        return k.offset(self.start, count, k.dtype.itemsize * self.lanes)

    def corner(self, row: Operand, column: Operand) -> Matrix:
        """Return what lies below and to the right of an element, with that element."""
        rows, columns = self.shape
        shape = self.k.cast(rows) - row, self.k.cast(columns) - column
        return replace(self, start=self.address(row, column), shape=shape)

    def __getitem__(self, place: tuple[Operand, Operand]) -> Value:
        return self.k.load(self.address(*place), self.k.dtype, self.lanes)

    def __setitem__(self, place: tuple[Operand, Operand], value: Operand) -> None:
        self.k.store(self.address(*place), self.k.cast(value, self.k.dtype, self.lanes))

    @contextmanager
    def places(self) -> Iterator[tuple[Value, Value]]:
        """Loop over every row and column, in the order of memory."""
        if self.strides[0] == 1:
            with self.T.places() as (column, row):
                yield row, column
        else:
            with self.k.loop(self.shape[0]) as row, self.k.loop(self.shape[1]) as column:
                yield row, column


class Builder(Routine):
    """The builder of a routine on matrices of one float dtype."""

    def __init__(
        self, name: str, dtype: DType, method: Method, owner: Builder | None = None
    ) -> None:
        module = owner.module if owner else Module()
        super().__init__(module, name, jobs.PARAMETERS, exported=owner is None)
        self.dtype = dtype
        self.method = method
        self.lanes = method.lanes
        self.imports: dict[str, int] = owner.imports if owner else {}

    def by_rows(self, start: Value, rows: Operand, columns: Operand) -> Matrix:
        return Matrix(self, start, (rows, columns), (columns, 1), self.lanes)

    def by_columns(self, start: Value, rows: Operand, columns: Operand) -> Matrix:
        return self.by_rows(start, columns, rows).T

    def after(self, matrix: Matrix) -> Value:
        """Return the memory that follows a matrix."""
        rows, columns = matrix.shape
        return self.offset(matrix.start, self.cast(rows) * columns, self.dtype.itemsize)

    @contextmanager
    def between(self, start: Value, end: Operand) -> Iterator[Value]:
        with self.loop(end - start) as step:
            yield start + step

    def least(self, a: Operand, b: Operand) -> Value:
        return self.select(self.cast(a) < b, a, b)

    def share_out(self, chunks: Value, task: Callable[..., None], *given: Value) -> Value:
        """Have our pool run what `task(k, chunk, *given)` writes, once for each chunk.

        It tells whether the call has been interrupted, in which case some chunks may be undone.
        """
        k = Builder(f"task{len(self.module.functions)}", self.dtype, self.method, self)
        context, chunk, _ = k.parameters
        task(k, chunk, *[k.load(k.field(context, i), x.dtype) for i, x in enumerate(given)])
        table = self.allocate(len(given) * WORD)
        for field, value in enumerate(given):
            self.put(table, field, value)
        self.imports.update(runtime_symbols())
        arguments = self.symbol(k.function.name), table, chunks
        return self.call("tracer_parallel_polling", *arguments, result=INT64).differs(0)

    def invoke(self, name: str, *arguments: Operand | str | Matrix) -> None:
        """Call a function, named without its dtype's letter. Fortran takes everything by address,
        and a matrix with its leading dimension."""
        passed = [x for each in arguments for x in self._passed(each)]
        lapack.call(self, self.imports, ("s" if self.dtype == FLOAT32 else "d") + name, passed)

    def succeeds(self, name: str, *arguments: Operand | str | Matrix) -> Value:
        """Call a function whose last parameter is its status, and tell whether that is zero."""
        status = self.allocate(WORD)
        self.invoke(name, *arguments, status)
        return self.load(status, lapack.integer()).equals(0)

    def _passed(self, argument: Operand | str | Matrix) -> list[Value]:
        """Return the addresses by which Fortran takes one argument."""
        if isinstance(argument, Matrix):
            down, across = argument.strides
            return [argument.start, *self._passed(across if down == 1 else down)]
        if isinstance(argument, Value) and argument.dtype == POINTER:
            return [argument]
        if isinstance(argument, str):
            value = self.c_int(ord(argument))
        elif isinstance(argument, float):
            value = self.constant(argument, self.dtype)
        else:
            value = self.convert(self.cast(argument), lapack.integer())
        slot = self.allocate(WORD)
        self.store(slot, value)
        return [slot]

    @contextmanager
    def or_nan(self, *results: Matrix) -> Iterator[Variable]:
        """Yield a flag, which the block clears if the results are to be NaN."""
        is_good = self.variable(self.constant(True, BOOL, self.lanes))
        yield is_good
        with self.when(self.any(~is_good.get()), rarely=True):
            for result in results:
                with result.places() as place:
                    result[place] = self.select(is_good.get(), result[place], math.nan)

    def copy(self, source: Matrix, target: Matrix, is_finite: Variable | None = None) -> None:
        """Copy as much as `target` holds, and clear the flag on meeting NaN or an infinity."""
        with target.places() as place:
            target[place] = value = source[place]
            if is_finite is not None:
                is_finite.set(is_finite.get() & (abs(value) < math.inf))


def job(
    generate: Callable[..., None],
    matrices: Type,
    sizes: Sequence[int],
    *options: bool,
    work: float,
    workspace: int = 0,
    method: Method = LIBRARY,
    is_long: bool = False,
) -> Job:
    """Return a job for the routine that `generate(k, *options)` writes. `workspace` is in elements.

    Only a single matrix whose work `is_long` gets the library's own threads.
    """
    if method.calls_library and max(sizes) > np.iinfo(lapack.integer()).max:
        raise ValueError(f"{matrices} is too large for SciPy's LAPACK, whose sizes have 32 bits.")
    items = math.prod(matrices.shape[:-2])
    is_threaded = items == 1 and is_long and thread_pool.thread_count() > 1
    symbol, address = _routine(generate, matrices.dtype, method, is_threaded, *options)
    workspace *= matrices.dtype.itemsize
    return Job(symbol, address, items, tuple(sizes), workspace, work / method.lanes**0.5)


@functools.cache
def _routine(
    generate: Callable[..., None], dtype: DType, method: Method, is_threaded: bool, *options: bool
) -> tuple[str, int]:
    flags = "_".join(str(int(x)) for x in (method.lanes, *method.panel, is_threaded, *options))
    name = f"tracer{generate.__name__}_{dtype.name}_{flags}_{method.calls_library}"
    k = Builder(name, dtype, method)
    holds_threads = method.calls_library and not is_threaded
    with lapack.one_thread(k, k.imports) if holds_threads else nullcontext():
        generate(k, *options)
    return name, k.compile(k.imports)


# Partial pivoting, in one matrix or in each lane of an interleaved group


def largest_from(k: Builder, a: Matrix, row: Value, column: Value) -> Value:
    """Return the first row from this one on with the largest element in `column`, as an int32."""
    best = k.variable(k.splat(k.convert(row, INT32), a.lanes))
    largest = k.variable(abs(a[row, column]))
    with k.between(row + 1, a.shape[0]) as i:
        size = abs(a[i, column])
        is_larger = size > largest.get()
        best.set(k.select(is_larger, k.convert(i, INT32), best.get()))
        largest.set(k.select(is_larger, size, largest.get()))
    return best.get()


def set_pivot(k: Builder, pivots: Value, row: Value, other: Value) -> None:
    k.store(_place(k, pivots, row), k.splat(k.convert(other, INT32), k.lanes))


def pivot_of(k: Builder, pivots: Value, row: Value) -> Value:
    return k.load(_place(k, pivots, row), INT32, k.lanes)


def _place(k: Builder, pivots: Value, row: Value) -> Value:
    return k.offset(pivots, row, INT32.itemsize * k.lanes)


def swap(k: Builder, a: Matrix, row: Value, other: Value) -> None:
    """Swap two rows. `other` may be a user's pivot, so one out of range reaches no memory."""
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
    k: Builder, pivots: Value, a: Matrix, first: Operand, end: Operand, backwards: bool = False
) -> None:
    """Swap each row from `first` to `end` with its pivot."""
    with k.loop(k.cast(end) - first) as step:
        row = k.cast(end) - 1 - step if backwards else step + first
        swap(k, a, row, pivot_of(k, pivots, row))
