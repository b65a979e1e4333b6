"""Combines the accumulators of the threads that share a reduction."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tracer.core.dtypes import INT32

from .. import maths
from ..expressions import Expr
from ..kernel import Value
from .blocks import BlockKernel, all_of
from .target import LANE_BITS, THREADS

Slot = dict[Expr, Value]
"""The accumulator of each reduction, for one parallel point."""


class Total(NamedTuple):
    number: Value
    """Of the slot."""
    slot: Slot
    is_mine: Value | None
    """Whether this is the one thread to finish it."""


def combine(
    k: BlockKernel, slots: Sequence[Slot], bits: Sequence[int], scratch: int
) -> list[Total]:
    """The threads whose numbers differ only in `bits` add up their slots, and share out the totals.

    Warps meet in shared memory from `scratch` on. Every thread of the block must take part.
    """
    first, is_mine = k.constant(0, INT32), None
    for bit in filter(range(LANE_BITS).__contains__, bits):
        is_upper, (half, odd) = (k.thread & 1 << bit).differs(0), divmod(len(slots), 2)
        if odd:
            kept = sent = slots
            is_mine = all_of([is_mine, ~is_upper])
        else:  # Each lane goes on with half of the slots, which halves the later exchanges.
            pairs = list(zip(slots[:half], slots[half:], strict=True))
            kept = [_choose(k, is_upper, upper, lower) for lower, upper in pairs]
            sent = [_choose(k, is_upper, lower, upper) for lower, upper in pairs]
            first += k.select(is_upper, k.constant(half, INT32), 0)
        received = [{x: k.exchange(value, bit) for x, value in slot.items()} for slot in sent]
        slots = [_join(k, a, b) for a, b in zip(kept, received, strict=True)]
    warp_bits = [bit for bit in bits if bit >= LANE_BITS]
    if not warp_bits:
        return [Total(first + number, slot, is_mine) for number, slot in enumerate(slots)]
    return [
        Total(first + number, slot, all_of([is_mine, exists]))
        for number, slot, exists in _across_warps(k, slots, warp_bits, scratch)
    ]


def _choose(k: BlockKernel, condition: Value, a: Slot, b: Slot) -> Slot:
    return {reduction: k.select(condition, a[reduction], b[reduction]) for reduction in a}


def _join(k: BlockKernel, a: Slot, b: Slot) -> Slot:
    return {x: maths.apply(k, x.attribute, [a[x], b[x]]) for x in a}


def _across_warps(
    k: BlockKernel, slots: Sequence[Slot], bits: Sequence[int], scratch: int
) -> list[Total]:
    """Each thread writes a column of slots, and then the warps take turns with the rows."""
    tables = {}
    for reduction in slots[0]:
        nbytes = len(slots) * THREADS * reduction.dtype.itemsize
        tables[reduction], scratch = k.shared(scratch, nbytes), scratch + nbytes

    def place(reduction: Expr, start: Value, offset: int) -> Value:
        size = reduction.dtype.itemsize
        return k.offset(k.offset(tables[reduction], start, size), offset, size)

    for position, slot in enumerate(slots):
        for reduction, value in slot.items():
            k.store(place(reduction, k.thread, position * THREADS), value)
    k.barrier()
    mask = sum(1 << bit for bit in bits)
    columns = [column for column in range(mask + 1) if column & mask == column]
    totals = []
    for least in range(0, len(slots), len(columns)):
        number = k.thread_bits(bits) + least
        exists = number < len(slots) if least + len(columns) > len(slots) else None
        row = number if exists is None else k.select(exists, number, 0)
        start = row * THREADS + (k.thread & ~mask)
        parts = [{x: k.load(place(x, start, at), x.dtype) for x in tables} for at in columns]
        totals.append(Total(row, functools.reduce(functools.partial(_join, k), parts), exists))
    return totals
