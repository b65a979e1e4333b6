"""Writing routines on matrices, which may call SciPy's LAPACK and BLAS by their function pointers.

A routine serves every size, so it is compiled once in a process, and programs import it by name.
"""

from __future__ import annotations

import ctypes
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tracer.core.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from tracer.core.graph import Type
from tracer.core.locking import imported

from ...codegen.builder import Variable
from ...codegen.host import current_target
from ...codegen.kernel_ir import POINTER, Module, Operand, Value
from ...loop_ir.steps import Job
from ...runtime import core, thread_pool
from ...runtime.routine import WORD, Routine, load_for_ever
from ..runtime import jobs
from .threads import holding_off_forks, one_thread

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


class Method(NamedTuple):
    """How a routine works. By default it takes plain loops over one matrix at a time."""

    lanes: int = 1
    """How many matrices are side by side in a vector."""
    panel: tuple[int, int] = (0, 0)
    """The vectors in a row of a panel, and their lanes."""
    calls_library: bool = False

    @property
    def width(self) -> int:
        return math.prod(self.panel)


LIBRARY = Method(calls_library=True)


def lanes_for_stack(matrices: Type) -> int:
    """A vector's, if there are matrices to fill half of them."""
    lanes = current_target().vector_bytes // matrices.dtype.itemsize
    return lanes if math.prod(matrices.shape[:-2]) >= max(2, lanes // 2) else 1


def panel_for(dtype: DType, columns: int) -> tuple[int, int]:
    target = current_target()
    lanes = target.vector_bytes // dtype.itemsize
    most = 4 if target.registers > 16 else 2 + target.has_fma
    return min(most, -(-columns // lanes)), lanes if columns > 1 else 1


@dataclass
class Matrix:
    """Numbers in memory, or vectors of them. The strides are in those."""

    k: Lapack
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
        """What lies below and to the right of an element, with that element."""
        rows, columns = self.shape
        shape = self.k.cast(rows) - row, self.k.cast(columns) - column
        return replace(self, start=self.address(row, column), shape=shape)

    def column(self, number: Value, first_row: Value) -> Matrix:
        """The lower part of a column, as a row."""
        shape = (1, self.shape[0] - first_row)
        return Matrix(self.k, self.address(first_row, number), shape, (0, self.strides[0]))

    def __getitem__(self, place: tuple[Operand, Operand]) -> Value:
        return self.k.load(self.address(*place), self.k.dtype, self.lanes)

    def __setitem__(self, place: tuple[Operand, Operand], value: Operand) -> None:
        self.k.store(self.address(*place), self.k.cast(value, self.k.dtype, self.lanes))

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
    """A routine for floats of one dtype."""

    def __init__(
        self, name: str, dtype: DType, method: Method, owner: Lapack | None = None
    ) -> None:
        module = owner.module if owner else Module()
        super().__init__(module, name, jobs.PARAMETERS, exported=owner is None)
        self.dtype = dtype
        self.method = method
        self.lanes = method.lanes
        self.imports: dict[str, int] = owner.imports if owner else {}

    @property
    def integer(self) -> DType:
        return _integer()

    def by_rows(self, start: Value, rows: Operand, columns: Operand) -> Matrix:
        return Matrix(self, start, (rows, columns), (columns, 1), self.lanes)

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

    def share_out(self, chunks: Value, task: Callable[..., None], *given: Value) -> Value:
        """Have our pool run what `task(k, chunk, *given)` writes, once for each chunk.

        It tells whether the call has been interrupted, in which case some chunks may be undone.
        """
        k = Lapack(f"task{len(self.module.functions)}", self.dtype, self.method, self)
        context, chunk, _ = k.parameters
        task(k, chunk, *[k.load(k.field(context, i), x.dtype) for i, x in enumerate(given)])
        table = self.allocate(len(given) * WORD)
        for field, value in enumerate(given):
            self.put(table, field, value)
        self.imports.update(core.symbols())
        arguments = self.symbol(k.function.name), table, chunks
        return self.call("tracer_parallel_polling", *arguments, result=INT64).differs(0)

    def invoke(self, name: str, *arguments: Operand | str | Matrix) -> None:
        """Call a function, named without its dtype's letter. Fortran takes everything by address,
        and a matrix with its leading dimension."""
        name = ("s" if self.dtype == FLOAT32 else "d") + name
        self.imports[f"scipy_{name}"] = _function(name)[0]
        with holding_off_forks(self, self.imports):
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
        is_good = self.variable(self.constant(True, BOOL, self.lanes))
        yield is_good
        with self.when(self.any(~is_good.get()), rarely=True):
            for result in results:
                with result.places() as place:
                    result[place] = self.select(is_good.get(), result[place], math.nan)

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
    method: Method = LIBRARY,
    is_long: bool = False,
) -> Job:
    """For the routine that `generate(k, *options)` writes. `workspace` is in elements.

    Only a single matrix whose work `is_long` gets the library's own threads.
    """
    if method.calls_library and max(sizes) > np.iinfo(_integer()).max:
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
    k = Lapack(
        f"tracer{generate.__name__}_{dtype.name}_{flags}_{method.calls_library}", dtype, method
    )
    with one_thread(k, k.imports) if method.calls_library and not is_threaded else nullcontext():
        generate(k, *options)
    return k.function.name, load_for_ever(k.module, k.imports, effort=2).address(k.function.name)
