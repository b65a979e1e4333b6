"""What the kernel IR gains on a GPU: the threads of a block, and the ways in which they meet."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tracer.core.dtypes import BOOL, FLOAT32, INT32, INT64, UINT32, UINT64

from ...codegen import maths
from ...codegen.builder import Kernel
from ...codegen.kernel_ir import POINTER, Module, Value
from ...loop_ir.expressions import Expr
from ..target import LANE_BITS, THREADS


class BlockKernel(Kernel):
    """What each thread of a launch runs. Its parameter is the address of the program's table."""

    def __init__(self, module: Module, name: str) -> None:
        super().__init__(module, name, [INT64], exported=True)
        self.thread = self.effect("special", (), INT32, 1, "tid.x")
        self.block = self.effect("special", (), INT32, 1, "ctaid.x")
        self._shared = self.effect("shared", (), POINTER, 1, 0)

    # Index arithmetic

    def divide(self, number: Value, divisor: int) -> tuple[Value, Value]:
        """Return the quotient and remainder of a number that is not negative."""
        if divisor.bit_count() == 1:
            return number >> divisor.bit_length() - 1, number & divisor - 1
        unsigned = self.bitcast(number, np.dtype(f"u{number.dtype.itemsize}"))
        operands = (unsigned, self.constant(divisor, unsigned.dtype))
        quotient = self.bitcast(self.pure("div", operands, unsigned.dtype, 1), number.dtype)
        return quotient, number - quotient * divisor

    def digits(self, number: Value, radices: Sequence[int]) -> list[Value]:
        """Return the digits of a number below the radices' product, the least significant first."""
        found = []
        for place, radix in enumerate(radices):
            zero = self.constant(0, number.dtype)
            if radix == 1:
                digit = zero
            elif all(later == 1 for later in radices[place + 1 :]):
                number, digit = zero, number
            else:
                number, digit = self.divide(number, radix)
            found.append(digit)
        return found

    def thread_bits(self, bits: Sequence[int]) -> Value:
        """Return the number that these bits of the thread's number spell, the lowest first."""
        masks: dict[int, int] = {}
        for place, bit in enumerate(bits):
            masks[bit - place] = masks.get(bit - place, 0) | 1 << place
        number = self.constant(0, INT32)
        for shift, mask in masks.items():
            number = self.thread >> shift & mask | number
        return number

    @contextmanager
    def only_if(self, condition: Value | None) -> Iterator[None]:
        """Open a `when`, unless the condition is None, and so known to hold."""
        if condition is None:
            yield
        else:
            with self.when(condition):
                yield

    # Memory

    def in_global_memory(self, address: Value) -> Value:
        return self.pure("global", (address,), POINTER, 1)

    def shared(self, offset: int, nbytes: int) -> Value:
        """Return a part of the block's shared memory, which grows to hold it."""
        self._shared.attribute = max(self._shared.attribute, offset + nbytes)
        return self.offset(self._shared, offset)

    def load_afresh(self, pointer: Value) -> Value:
        """Load an int64 that the host may be writing."""
        return self.effect("load_afresh", (pointer,), INT64)

    def update(self, action: str, pointer: Value, value: Value) -> None:
        """Do an atomic `add`, `maximum` or `minimum` of 32 or 64 bits. Only `add` takes floats."""
        self.effect("update", (pointer, value), attribute=action)

    def compare_exchange(self, pointer: Value, expected: Value, new: Value) -> Value:
        return self.effect("compare_exchange", (pointer, expected, new), new.dtype)

    # Meeting other threads

    def barrier(self) -> None:
        self.call("llvm.nvvm.barrier0")

    def any_thread(self, condition: Value) -> Value:
        """Meet at a barrier, and return whether the condition held for any thread of the block."""
        vote = self.convert(condition, INT32)
        return self.call("llvm.nvvm.barrier0.or", vote, result=INT32).differs(0)

    def warp_shuffle(self, value: Value, bit: int) -> Value:
        """Return the value in the lane whose number differs in this bit. All lanes must ask."""
        dtype = value.dtype
        if dtype.itemsize == 8:
            whole = self.bitcast(value, UINT64)
            halves = [self.warp_shuffle(self.convert(x, UINT32), bit) for x in (whole, whole >> 32)]
            low, high = [self.convert(half, UINT64) for half in halves]
            return self.bitcast(high << 32 | low, dtype)
        fit = self.bitcast if dtype.itemsize == 4 else self.convert
        every_lane, distance, last_lane = [self.constant(x, INT32) for x in (-1, 1 << bit, 31)]
        operands = every_lane, fit(value, INT32), distance, last_lane
        return fit(self.call("llvm.nvvm.shfl.sync.bfly.i32", *operands, result=INT32), dtype)

    def follow_previous_kernel(self) -> None:
        """Wait for the stores of the kernel before, which need not have landed when this starts.

        Letting a kernel start any earlier than the end of that one's blocks would crowd its own
        on a few multiprocessors.
        """
        self.effect("follow", ())

    # Tensor cores

    def to_tf32(self, value: Value) -> Value:
        return self.bitcast(self.call("llvm.nvvm.f2tf32.rna", value, result=INT32), FLOAT32)

    def multiply_tiles(
        self, left: Sequence[Value], right: Sequence[Value], totals: Sequence[Value]
    ) -> list[Value]:
        """Return a warp's 16 x 8 `totals` plus the product of 16 x 8 and 8 x 8 matrices, in TF32.

        Lane `4 g + t` holds rows `g` and `g + 8` of `left` at depth `t`, and then at `t + 4`;
        column `g` of `right` at those depths; and columns `2 t` and `2 t + 1` of the same rows.
        """
        factors = [self.bitcast(x, INT32) for x in (*left, *right)]
        result = self.effect("multiply_tiles", (*factors, *totals), FLOAT32, len(totals))
        return [self.extract(result, lane) for lane in range(len(totals))]


def all_of(conditions: Sequence[Value | None]) -> Value | None:
    """Return the conjunction of these, where None stands for a condition that always holds."""
    result = None
    for condition in conditions:
        if condition is not None:
            assert condition.dtype == BOOL
            result = condition if result is None else result & condition
    return result


# Block reductions

Slot = dict[Expr, Value]
"""The accumulator of each reduction, for one parallel point."""


class Total(NamedTuple):
    number: Value  # of the slot
    slot: Slot
    is_mine: Value | None  # whether this is the one thread to finish it


def combine(
    k: BlockKernel, slots: Sequence[Slot], bits: Sequence[int], scratch: int
) -> list[Total]:
    """The threads whose numbers differ only in `bits` add up their slots, and share out the totals.

    Warps meet in shared memory from `scratch` on. Every thread of the block must take part.
    """
    first, is_mine = k.constant(0, INT32), None
    for bit in (bit for bit in bits if bit < LANE_BITS):
        is_upper, (half, odd) = (k.thread & 1 << bit).differs(0), divmod(len(slots), 2)
        if odd:
            kept = sent = slots
            is_mine = all_of([is_mine, ~is_upper])
        else:  # Each lane goes on with half of the slots, which halves the later exchanges.
            pairs = list(zip(slots[:half], slots[half:], strict=True))
            kept = [_choose(k, is_upper, upper, lower) for lower, upper in pairs]
            sent = [_choose(k, is_upper, lower, upper) for lower, upper in pairs]
            first += k.select(is_upper, k.constant(half, INT32), 0)
        received = [{x: k.warp_shuffle(value, bit) for x, value in slot.items()} for slot in sent]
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
