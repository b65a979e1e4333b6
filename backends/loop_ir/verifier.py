"""Verifies a program's steps, which the checking mode does after every pass."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Concatenate, ParamSpec

from tracer.core.dtypes import BOOL, INT64
from tracer.core.errors import InvalidIRError
from tracer.core.graph import is_checking

from .expressions import (
    AFTER_REDUCTION,
    Access,
    Buffer,
    Index,
    Role,
    axes_in,
    bounds,
    expressions_in,
)
from .stages import Stage
from .steps import Branch, Control, Program, Repeat, Step, own_reads

_WRITABLE = (Role.TEMPORARY, Role.RESULT)

_Options = ParamSpec("_Options")


def run_pass(
    program: Program,
    change: Callable[Concatenate[Sequence[Step], _Options], Sequence[Step]],
    *arguments: _Options.args,
    **keywords: _Options.kwargs,
) -> None:
    """Replace the program's steps by what `change` makes of them."""
    program.steps = change(program.steps, *arguments, **keywords)
    verify(program, change.__name__)


def verify(program: Program, after: str) -> None:
    """In the checking mode, raise if the pass `after` has broken a rule."""
    if not is_checking():
        return
    written: set[Buffer] = set()
    for fault in _faults(program.steps, written, {}):
        raise InvalidIRError(f"After `{after}`, {fault}")
    for result in program.results:
        if result.nbytes and result not in written:
            raise InvalidIRError(f"After `{after}`, nothing writes {result}.")


def _faults(steps: Sequence[Step], written: set[Buffer], turns: Mapping[str, int]) -> Iterator[str]:
    """Yield the steps' faults, and add to `written`. `turns` counts the loops around them."""
    for step in steps:
        if isinstance(step, Stage):
            faults = [*_stage_faults(step, turns), *_read_faults(step, written)]
            yield from (f"this stage {fault}:\n{step}" for fault in faults)
            written.update(step.writes, (buffer.storage for buffer in step.writes))
        else:
            yield from _control_faults(step, written, turns)


def _control_faults(step: Control, written: set[Buffer], turns: Mapping[str, int]) -> Iterator[str]:
    if isinstance(step, Branch) or not step.blocks:  # A loop writes its own condition.
        yield from (f"a {type(step).__name__} {fault}." for fault in _read_faults(step, written))
    if isinstance(step, Repeat):
        turns = {**turns, step.counter: step.count}
    if isinstance(step, Branch):
        outcomes = [set(written) for _ in step.blocks]
        for block, outcome in zip(step.blocks, outcomes, strict=True):
            yield from _faults(block, outcome, turns)
        written.update(set.intersection(*outcomes))
    else:
        written.update(step.results if step.blocks else ())
        for block in step.blocks:
            yield from _faults(block, written, turns)
    written.update(x for x in step.results if x.role in _WRITABLE)


def _read_faults(step: Step, written: set[Buffer]) -> Iterator[str]:
    for buffer in own_reads(step):
        if buffer.role in _WRITABLE:
            if buffer.nbytes and buffer not in written and not _starts_totals(step, buffer):
                yield f"reads {buffer} before it is written"
        elif isinstance(step, Stage) and buffer.storage in written:
            yield f"reads {buffer} after a result has taken its memory"


def _starts_totals(step: Step, buffer: Buffer) -> bool:
    """Tell whether a step keeps a chunk's totals in a buffer, which its first tile overwrites."""
    return isinstance(step, Stage) and buffer in step.writes and "turn" in step.arguments


def _stage_faults(stage: Stage, turns: Mapping[str, int]) -> Iterator[str]:
    """Yield what is wrong with a stage's axes, accesses and stores."""
    rank = len(stage.extents)
    named = {*stage.reduced, *stage.ordered, stage.vector_axis, stage.tile_axis} - {None}
    used = {x.axes for x in stage.accesses} | {x.axes for x in stage.exprs}
    if not named.issubset(range(rank)) or any(axes >> rank for axes in used - {AFTER_REDUCTION}):
        yield "uses an axis that it lacks"
        return
    if bool(stage.reduced) != bool(stage.reductions):
        yield "has reduced axes without a reduction, or the reverse"
    for access in stage.accesses:
        yield from _access_faults(stage, access, turns)
    for store in stage.stores:
        buffer = store.access.buffer
        if buffer.role not in _WRITABLE:
            yield f"writes {buffer}, which is not its own"
        if store.value.dtype != buffer.dtype:
            yield f"stores {store.value.dtype} in {buffer}"
        varying = axes_in(store.access.indices)
        for axis, extent in enumerate(stage.extents):
            varies = varying >> axis & 1
            if store.is_late and axis in stage.reduced:
                if varies and varying != AFTER_REDUCTION:
                    yield f"stores a total along i{axis}, which is reduced"
            elif extent > 1 and not varies and axis not in stage.ordered:
                yield f"stores to one element of {buffer} all along i{axis}, in no order"


def _access_faults(stage: Stage, access: Access, turns: Mapping[str, int]) -> Iterator[str]:
    """Yield what is wrong with an access's rank, layout, types and bounds."""
    buffer, indices, mask = access
    if len(indices) != len(buffer.shape):
        yield f"gives {buffer} {len(indices)} indices"
        return
    if buffer.order is not None and sorted(buffer.order) != list(range(len(buffer.shape))):
        yield f"lays {buffer} out in the order {buffer.order}"
    if any(x.dtype != INT64 for x in expressions_in(indices)) or (mask and mask.dtype != BOOL):
        yield f"reaches {buffer} by an index that is no int64, or a mask that is no bool"
    if mask is None and stage.volume:
        for index, size in zip(indices, buffer.shape, strict=True):
            reach = _static_bounds(index, stage, turns)
            if reach and not 0 <= reach[0] <= reach[1] < size:
                yield f"reaches from {reach[0]} to {reach[1]} along {size} places of {buffer}"


def _static_bounds(
    index: Index, stage: Stage, turns: Mapping[str, int]
) -> tuple[float, float] | None:
    """Return an index's bounds, with a loop's counter as an axis; None if it depends on data."""
    extents, terms = list(stage.extents), []
    for term, scale in index.terms:
        if not isinstance(term, int):
            if term.op != "argument" or term.attribute not in turns:
                return None
            extents.append(turns[term.attribute])
            term = len(extents) - 1
        terms.append((term, scale))
    return bounds(Index(tuple(terms), index.offset), extents)
