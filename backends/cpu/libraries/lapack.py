"""Writing routines around SciPy's LAPACK and BLAS, which are called by their function pointers.

A routine serves every size, so it is compiled once in a process, and programs import it by name.
"""

from __future__ import annotations

import ctypes
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracer.core.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from tracer.core.graph import Type
from tracer.core.locking import imported

from ...builder import Variable
from ...kernel import POINTER, Module, Operand, Value
from ...steps import Job
from ..runtime import core, jobs, pool
from ..runtime.routine import WORD, Routine, load_for_ever
from .threads import one_thread

_INTEGERS = {"int": INT32, "int32_t": INT32, "int64_t": INT64, "long long": INT64, "long": INT64}


def _capsule_function(name: str, result: Any, *more: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *more)((name, ctypes.pythonapi))


@functools.cache
def _function(name: str) -> tuple[int, str]:
    """A function's address, and its signature in C."""
    modules = [imported(f"scipy.linalg.cython_{x}") for x in ("lapack", "blas")]
    capsule = next(x.__pyx_capi__[name] for x in modules if name in x.__pyx_capi__)
    signature = _capsule_function("PyCapsule_GetName", ctypes.c_char_p)(capsule)
    get_pointer = _capsule_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.c_char_p)
    return get_pointer(capsule, signature), signature.decode()


def integer_of(signature: str) -> DType:
    """The type of a function's first parameter, which points to an integer."""
    match = re.match(r"void \((?:npy_)?([\w ]+?) \*", signature)
    spelling = match[1] if match else ""
    for name, dtype in _INTEGERS.items():
        if spelling in (name, name.removesuffix("_t")):
            return dtype
    raise RuntimeError(
        f"Expected SciPy's LAPACK to take integers of 32 or 64 bits, got `{signature}`.\n"
        "Install a release of SciPy from its wheels."
    )


@functools.cache
def _integer() -> DType:
    return integer_of(_function("dgetrf")[1])


@dataclass
class Matrix:
    """Numbers in memory. The strides are in elements."""

    k: Lapack
    start: Value
    shape: tuple[Operand, Operand]
    strides: tuple[Operand, Operand]

    @property
    def T(self) -> Matrix:
        return Matrix(self.k, self.start, self.shape[::-1], self.strides[::-1])

    def address(self, row: Operand, column: Operand) -> Value:
        k, (down, across) = self.k, self.strides
        return k.offset(self.start, k.cast(row) * down + k.cast(column) * across, k.dtype.itemsize)

    def corner(self, row: Operand, column: Operand) -> Matrix:
        """What lies below and to the right of an element, with that element."""
        rows, columns = self.shape
        shape = self.k.cast(rows) - row, self.k.cast(columns) - column
        return Matrix(self.k, self.address(row, column), shape, self.strides)

    def column(self, number: Value, first_row: Value) -> Matrix:
        """The lower part of a column, as a row."""
        shape = (1, self.shape[0] - first_row)
        return Matrix(self.k, self.address(first_row, number), shape, (0, self.strides[0]))

    def __getitem__(self, place: tuple[Operand, Operand]) -> Value:
        return self.k.load(self.address(*place), self.k.dtype)

    def __setitem__(self, place: tuple[Operand, Operand], value: Operand) -> None:
        self.k.store(self.address(*place), self.k.cast(value, self.k.dtype))

    @contextmanager
    def places(self) -> Iterator[tuple[Value, Value]]:
        """Every row and column, in the order of memory."""
        if self.strides[0] == 1:
            with self.T.places() as (column, row):
                yield row, column
        else:
            with self.k.loop(self.shape[0]) as row, self.k.loop(self.shape[1]) as column:
                yield row, column


class Lapack(Routine):
    """A routine for floats of one dtype. One that `is_tiny` calls nothing."""

    def __init__(self, name: str, dtype: DType, is_tiny: bool, owner: Lapack | None = None) -> None:
        module = owner.module if owner else Module()
        super().__init__(module, name, jobs.PARAMETERS, exported=owner is None)
        self.dtype = dtype
        self.is_tiny = is_tiny
        self.imports: dict[str, int] = owner.imports if owner else {}

    @property
    def integer(self) -> DType:
        return _integer()

    def by_rows(self, start: Value, rows: Operand, columns: Operand) -> Matrix:
        return Matrix(self, start, (rows, columns), (columns, 1))

    def by_columns(self, start: Value, rows: Operand, columns: Operand) -> Matrix:
        return self.by_rows(start, columns, rows).T

    def after(self, matrix: Matrix) -> Value:
        """The memory that follows a matrix."""
        rows, columns = matrix.shape
        return self.offset(matrix.start, self.cast(rows) * columns, self.dtype.itemsize)

    @contextmanager
    def between(self, start: Value, end: Operand) -> Iterator[Value]:
        with self.loop(end - start) as step:
            yield start + step

    def least(self, a: Operand, b: Operand) -> Value:
        return self.select(self.cast(a) < b, a, b)

    def share_out(self, chunks: Value, task: Callable[..., None], *given: Value) -> None:
        """Have our pool run what `task(k, chunk, *given)` writes, once for each chunk."""
        k = Lapack(f"task{len(self.module.functions)}", self.dtype, self.is_tiny, self)
        context, chunk, _ = k.parameters
        task(k, chunk, *[k.load(k.field(context, i), x.dtype) for i, x in enumerate(given)])
        table = self.allocate(len(given) * WORD)
        for field, value in enumerate(given):
            self.put(table, field, value)
        self.imports.update(core.symbols())
        self.call("tracer_parallel", self.symbol(k.function.name), table, chunks)

    def invoke(self, name: str, *arguments: Operand | str | Matrix) -> None:
        """Call a function, named without its dtype's letter. Fortran takes everything by address,
        and a matrix with its leading dimension."""
        name = ("s" if self.dtype == FLOAT32 else "d") + name
        self.imports[f"scipy_{name}"] = _function(name)[0]
        self.call(f"scipy_{name}", *[x for each in arguments for x in self._passed(each)])

    def succeeds(self, name: str, *arguments: Operand | str | Matrix) -> Value:
        """`invoke` for a function whose last parameter is its status."""
        status = self.allocate(WORD)
        self.invoke(name, *arguments, status)
        return self.load(status, self.integer).equals(0)

    def _passed(self, argument: Operand | str | Matrix) -> list[Value]:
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
            value = self.convert(self.cast(argument), self.integer)
        slot = self.allocate(WORD)
        self.store(slot, value)
        return [slot]

    @contextmanager
    def or_nan(self, *results: Matrix) -> Iterator[Variable]:
        """Gives a flag, which the block clears if the results are to be NaN."""
        is_good = self.variable(self.constant(True, BOOL))
        yield is_good
        with self.when(~is_good.get(), rarely=True):
            for result in results:
                with result.places() as place:
                    result[place] = math.nan

    def copy(self, source: Matrix, target: Matrix, is_finite: Variable | None = None) -> None:
        """As much as `target` holds. It clears the flag if it meets NaN or an infinity."""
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
    is_tiny: bool = False,
    is_long: bool = False,
) -> Job:
    """For the routine that `generate(k, *options)` writes. `workspace` is in elements.

    Only a single matrix whose work `is_long` gets the library's own threads.
    """
    if not is_tiny and max(sizes) > np.iinfo(_integer()).max:
        raise ValueError(f"{matrices} is too large for SciPy's LAPACK, whose sizes have 32 bits.")
    items = math.prod(matrices.shape[:-2])
    is_threaded = items == 1 and is_long and pool.thread_count() > 1
    symbol, address = _routine(generate, matrices.dtype, is_tiny, is_threaded, *options)
    return Job(symbol, address, items, tuple(sizes), workspace * matrices.dtype.itemsize, work)


@functools.cache
def _routine(
    generate: Callable[..., None], dtype: DType, is_tiny: bool, is_threaded: bool, *options: bool
) -> tuple[str, int]:
    flags = "".join(str(int(flag)) for flag in (is_tiny, is_threaded, *options))
    k = Lapack(f"tracer{generate.__name__}_{dtype.name}_{flags}", dtype, is_tiny)
    with nullcontext() if is_tiny or is_threaded else one_thread(k, k.imports):
        generate(k, *options)
    return k.function.name, load_for_ever(k.module, k.imports, effort=2).address(k.function.name)
