"""Batch interleaving: a group of small matrices runs side by side, one in each SIMD lane.

A group's arrays are interleaved in the workspace. The loops for one matrix then serve all of them.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tracer.core.dtypes import FLOAT32, FLOAT64, INT64, DType

from ...codegen.kernel_ir import POINTER, Module, Value
from ...runtime.routine import Routine
from ..codegen.vectors import transpose
from ..runtime import jobs
from .matrices import Builder

_RUN = 4
"""So many elements of a row move at once. Longer runs take as many shuffles for each element."""

_Move = Callable[[Routine, DType, Sequence[Value], Sequence[Value]], None]
"""It is given an address in each row, and the addresses of the vectors for a run from there."""


@contextmanager
def each_group(
    k: Builder, sizes: int, operands: Sequence[DType | None], results: Sequence[DType]
) -> Iterator[list[Value]]:
    """Loop as `each_item` does, but over groups. An operand whose dtype is None is not read."""
    dtypes, lanes = [*operands, *results], k.lanes
    with jobs.each_run(k, sizes, len(dtypes), lanes) as (given, arrays, count, workspace):
        if lanes == 1:
            yield [*given, *[start for start, _ in arrays], workspace]
            return
        places, moves = [], []
        for dtype, (start, nbytes) in zip(dtypes, arrays, strict=True):
            places.append(workspace)
            if dtype is not None:
                length = nbytes / dtype.itemsize
                moves.append((dtype, lanes, start, length, count, length, workspace, lanes))
                workspace = k.offset(workspace, nbytes, lanes)
        for move in moves[: -len(results)]:
            interleave(k, *move)
        yield [*given, *places, workspace]
        for move in moves[-len(results) :]:
            separate(k, *move)


def _move(move: _Move, k: Builder, dtype: DType, lanes: int, *places: Value | int) -> None:
    """Call a transposition between rows and vectors. Lanes past the last row repeat that.

    `places` are the rows' start, stride, count and length, and the vectors' start and stride.
    """
    name, address = _mover(move, FLOAT64 if dtype.itemsize == 8 else FLOAT32, lanes)
    k.imports[name] = address
    k.call(name, *places)


@functools.cache
def _mover(move: _Move, dtype: DType, lanes: int) -> tuple[str, int]:
    name = f"tracer{move.__name__}_{dtype.name}x{lanes}"
    k = Routine(Module(), name, [POINTER, INT64, INT64, INT64, POINTER, INT64], exported=True)
    start, stride, count, length, vectors, step = k.parameters
    size, longest = dtype.itemsize, min(_RUN, lanes)
    rows = [k.offset(start, k.select(count > i, i, count - 1) * stride, size) for i in range(lanes)]
    rest = length & (longest - 1)
    for run, first, runs in ((1, k.cast(0), rest), (longest, rest, length / longest)):
        with k.loop(runs) as number:
            column = first + number * run
            places = [k.offset(vectors, (column + i) * step, size) for i in range(run)]
            move(k, dtype, [k.offset(row, column, size) for row in rows], places)
    return name, k.compile({})


def _to_vectors(k: Routine, dtype: DType, rows: Sequence[Value], places: Sequence[Value]) -> None:
    runs = [k.load(row, dtype, len(places)) for row in rows]
    if len(places) == 1:
        vectors = [k.splat(runs[0], len(rows))]
        for lane, element in enumerate(runs[1:], 1):
            vectors[0] = k.insert(vectors[0], lane, element)
    else:
        vectors = transpose(k, runs, len(rows))
    for place, vector in zip(places, vectors, strict=True):
        k.store(place, vector)


def _to_rows(k: Routine, dtype: DType, rows: Sequence[Value], places: Sequence[Value]) -> None:
    lanes, run = len(rows), len(places)
    vectors = [k.load(place, dtype, lanes) for place in places]
    zipped = [lane + side for lane in range(lanes) for side in (0, lanes)]
    for _ in range(run.bit_length() - 1):
        pairs = zip(vectors[: run // 2], vectors[run // 2 :], strict=True)
        vectors = [k.shuffle(*x, half) for x in pairs for half in (zipped[:lanes], zipped[lanes:])]
    # Where the last row repeats, its own lane is stored last.
    for row in reversed(range(lanes)):
        number, first = divmod(row * run, lanes)
        k.store(rows[row], k.shuffle(vectors[number], vectors[number], range(first, first + run)))


interleave = functools.partial(_move, _to_vectors)
separate = functools.partial(_move, _to_rows)
