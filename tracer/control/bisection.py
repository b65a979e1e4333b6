"""Visiting the states of a loop from last to first, with no tape.

A stack holds some earlier states. To reach the one that is wanted, run from the top of the stack
half of the way, push that state, and repeat. So `n` visits take about `n * log2(n) / 2` steps.
"""

from collections.abc import Callable
from typing import Any

from tracer import primitives as prim
from tracer.control import builders
from tracer.core.array import Array
from tracer.core.dtypes import INT64

# Enough to halve 2**30 trips. Beyond that the last slot takes the whole way, slowly but rightly.
CHECKPOINTS = 32

State = list[Array]


def _count(number: int) -> Array:
    return prim.full((), number, INT64)


def _read(stack: Array, slot: Array) -> Array:
    return prim.reshape(prim.gather(stack, [slot], (0,), (1,)), stack.shape[1:])


def _write(stack: Array, slot: Array, x: Array) -> Array:
    row = prim.reshape(x, (1, *x.shape))
    return prim.scatter(stack, row, None, [slot], (0,))


def walk_back(
    test: Callable[[State], Array],
    advance: Callable[[State], State],
    start: State,
    visit: Callable[[State, Any], Any],
    carry: Any,
) -> Any:
    """`carry = visit(state, carry)` for each state that a loop advances from, latest first."""

    def counted(entry: State) -> State:
        """An entry is a number of trips, followed by the state after them."""
        return [prim.add(entry[0], 1), *advance(entry[1:])]

    def run_until(trips: Array, entry: State) -> Any:
        return builders.while_loop(lambda x: prim.less(x[0], trips), counted, entry)

    def visit_latest(outer: Any) -> Any:
        remaining, top, stacks, carry = outer
        wanted = prim.sub(remaining, 1)

        def push_midpoint(inner: Any) -> Any:
            top, stacks = inner
            entry = [_read(stack, top) for stack in stacks]
            middle = prim.shift_right(prim.add(prim.add(entry[0], wanted), 1), 1)
            top = prim.add(top, 1)
            entry = run_until(prim.select(prim.less(top, CHECKPOINTS - 1), middle, wanted), entry)
            return top, [_write(stack, top, x) for stack, x in zip(stacks, entry, strict=True)]

        def falls_short(inner: Any) -> Array:
            top, stacks = inner
            return prim.less(_read(stacks[0], top), wanted)

        top, stacks = builders.while_loop(falls_short, push_midpoint, (top, stacks))
        carry = visit([_read(stack, top) for stack in stacks[1:]], carry)
        return wanted, prim.maximum(prim.sub(top, 1), 0), stacks, carry

    first = [_count(0), *start]
    trips = builders.while_loop(lambda entry: test(entry[1:]), counted, first)[0]
    stacks = [prim.pad(prim.reshape(x, (1, *x.shape)), *_room_after(x)) for x in first]
    outer = trips, _count(0), stacks, carry
    return builders.while_loop(lambda x: prim.less(0, x[0]), visit_latest, outer)[3]


def _room_after(x: Array) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (0,) * (x.ndim + 1), (CHECKPOINTS - 1, *(0,) * x.ndim)
