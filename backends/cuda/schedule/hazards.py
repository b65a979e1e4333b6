"""Makes scatters whose updates may meet safe to run in parallel."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tracer.core.dtypes import BOOL, FLOAT32, INT32, INT64, UINT32, UINT64

from ...codegen import maths
from ...codegen.kernel_ir import Value
from ...loop_ir.expressions import Access, Buffer, Expr, Index, constant, load, position
from ...loop_ir.stages import Stage, Store
from ...loop_ir.steps import Step
from ...lowering.views import merged
from ..codegen.blocks import BlockKernel

UPDATE = "update"
"""As a store's value: combine its operand with what is there, by the primitive that it names."""

# The hardware's atomic sum of float32 takes denormals for zero. Added to a number of this size
# they vanish in any case, and none can result.
_LEAST_ADDED_BY_HARDWARE = 2.0**-100


def parallelise_scatters(steps: Sequence[Step]) -> list[Step]:
    result: list[Step] = []
    for step in steps:
        if not isinstance(step, Stage):
            result.append(step.map_blocks(parallelise_scatters))
        else:
            result += _parallel(step) if step.ordered else [step]
    return result


def _parallel(stage: Stage) -> list[Stage]:
    def storing(access: Access, value: Expr) -> Stage:
        return replace(stage, stores=[Store(access, value)])

    ((access, value),) = stage.stores
    if access in stage.loads:
        return [storing(access, Expr(UPDATE, value.operands[1:], value.dtype, value.op))]
    # The last write must win, so the updates first bid for their places.
    dtype = INT32 if stage.volume < 2**31 else INT64
    axes = range(len(stage.extents))
    bid = position(merged(tuple(map(Index.of, axes)), stage.extents, axes), dtype)
    best = access._replace(buffer=Buffer(access.buffer.shape, dtype))
    wins = Expr("equal", [load(best), bid], BOOL, {})
    if access.mask:
        wins = Expr("bitwise_and", [access.mask, wins], BOOL, {})
    return [
        storing(best, constant(0, dtype)),
        storing(best, Expr(UPDATE, [bid], dtype, "maximum")),
        storing(access._replace(mask=wins), value),
    ]


def update(k: BlockKernel, combine: str, pointer: Value, value: Value, is_alone: bool) -> None:
    dtype = value.dtype
    if is_alone:
        k.store(pointer, maths.apply(k, combine, [k.load(pointer, dtype), value]))
    elif combine == "add" and dtype == FLOAT32:
        with k.when(abs(value) < _LEAST_ADDED_BY_HARDWARE, rarely=True):
            _update_by_trying(k, combine, pointer, value)
        with k.otherwise():
            k.update(combine, pointer, value)
    elif dtype.itemsize >= 4 and (combine == "add" or (combine != "mul" and dtype.kind != "f")):
        k.update(combine, pointer, value)
    else:
        _update_by_trying(k, combine, pointer, value)


def _update_by_trying(k: BlockKernel, combine: str, pointer: Value, value: Value) -> None:
    """Exchange the word that holds the element for a new one, until no other thread has first."""
    dtype, size = value.dtype, value.dtype.itemsize
    word, bits = UINT64 if size == 8 else UINT32, np.dtype(f"u{size}")
    shift = k.constant(0, word)
    if size < word.itemsize:
        place = k.bitcast(pointer, INT64) & word.itemsize - 1
        pointer, shift = k.offset(pointer, -place), k.convert(place * 8, word)
    others = ~(k.constant(256**size - 1, word) << shift)
    fit = k.convert if dtype == BOOL else k.bitcast
    # A first guess of zero, which costs one more try, saves a load that races with the others.
    seen = k.variable(k.constant(0, word))
    with k.forever():
        old = seen.get()
        element = fit(k.convert(old >> shift, bits), dtype)
        new = fit(maths.apply(k, combine, [element, value]), bits)
        found = k.compare_exchange(pointer, old, old & others | k.convert(new, word) << shift)
        seen.set(found)
        k.leave_if(found.equals(old))
