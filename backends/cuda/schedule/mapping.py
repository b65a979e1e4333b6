"""How a stage's axes are shared among blocks, threads and unrolled code, and what bears on it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...loop_ir.expressions import Access, Buffer
from ...loop_ir.stages import Stage
from .. import cost_model
from ..codegen.points import vector_width
from ..target import Target

LONGEST_CODE = 1200
_SCATTERED = 4096
"""Stands for the stride of a gather."""


class Share(NamedTuple):
    """A step along an axis gives each of `threads` threads `unroll` places, in runs of `run`."""

    threads: int
    unroll: int
    run: int
    steps: int

    @property
    def step(self) -> int:
        return self.threads * self.unroll

    def places_within(self, extent: int) -> int:
        """How many of a thread's places can lie inside an axis this long."""
        return min(self.unroll, -(-extent // (self.threads * self.run)) * self.run)

    @property
    def offsets(self) -> list[int]:
        """Of a thread's places, from its first."""
        return [u // self.run * self.threads * self.run + u % self.run for u in range(self.unroll)]


class Schedule(NamedTuple):
    """A block takes one step along each parallel axis, and loops over the reduced ones."""

    cost: float
    shares: Mapping[int, Share]
    order: Sequence[int]
    """The axes, from the one along which neighbouring threads lie."""
    blocks: int
    chunks: int = 1
    """How many blocks share the steps of `chunked_axis`, each with totals of its own."""
    chunked_axis: int | None = None


class Setting(NamedTuple):
    """What a schedule must suit, besides its stage."""

    target: Target
    chunks: int | None = 1
    """None leaves the number free."""
    neighbours: int = 0
    """For a stage in a chain, how many blocks of that share a multiprocessor."""
    last_extent: tuple[int, int] | None = None
    """An axis that is shorter in the chain's last tile, and its extent there."""


class Use(NamedTuple):
    """An access, as far as its cost goes."""

    strides: tuple[int, ...]
    """In bytes."""
    widths: tuple[int, ...]
    itemsize: int
    is_shared: bool
    is_late: bool
    is_load: bool
    is_aligned: bool
    """Whether its rows start on sectors."""


@dataclass(frozen=True)
class Facts:
    extents: tuple[int, ...]
    reduced: frozenset[int]
    uses: tuple[Use, ...]
    arithmetic: tuple[tuple[int, float], ...]
    """The instructions that depend on each set of axes."""
    epilogue: float
    total_bytes: int
    """Of one total of each reduction."""
    sums_floats: bool
    nbytes: int


def lone_schedule(stage: Stage) -> Schedule:
    """For a single thread, whose arrays can stay in registers only if it needs no loop."""
    room = LONGEST_CODE / (1 + cost_model.arithmetic(stage.exprs))
    shares = {}
    for axis, extent in reversed([*enumerate(stage.extents)]):
        is_unrolled = extent <= room
        shares[axis] = Share(1, extent, 1, 1) if is_unrolled else Share(1, 1, 1, extent)
        room = room / extent if is_unrolled else 1
    blocks = math.prod(shares[axis].steps for axis in stage.parallel)
    return Schedule(0, shares, list(shares), blocks)


def strides_of(access: Access, stage: Stage) -> tuple[int, ...]:
    (index,), size = access.indices, access.buffer.dtype.itemsize
    indexing = [term.axes for term, _ in index.terms if not isinstance(term, int)]
    return tuple(
        _SCATTERED if any(x >> axis & 1 for x in indexing) else abs(index.coefficient(axis)) * size
        for axis in range(len(stage.extents))
    )


def memory_traffic(stage: Stage) -> int:
    """The bytes that must cross between the GPU and its memory."""

    def touched(accesses: Sequence[Access]) -> int:
        counts: Counter[Buffer] = Counter()
        for access in accesses:
            counts[access.buffer] += stage.points(access.axes) * access.buffer.dtype.itemsize
        return sum(min(buffer.nbytes, count) for buffer, count in counts.items())

    return touched(stage.loads) + touched([store.access for store in stage.stores])


def facts_of(stage: Stage, in_shared: Mapping[Buffer, int]) -> Facts:
    axes = range(len(stage.extents))
    early = {expr.attribute for expr in stage.body if expr.op == "load"}

    def use_of(access: Access, is_late: bool, is_load: bool) -> Use:
        strides, buffer = strides_of(access, stage), access.buffer
        widths = tuple(vector_width(access, axis) for axis in axes)
        is_aligned = all(x < cost_model.SECTOR // 2 or x % cost_model.SECTOR == 0 for x in strides)
        itemsize, is_shared = buffer.dtype.itemsize, buffer in in_shared
        return Use(strides, widths, itemsize, is_shared, is_late, is_load, is_aligned)

    uses = [use_of(access, access not in early, True) for access in stage.loads]
    uses += [use_of(store.access, store.is_late, False) for store in stage.stores]
    every_axis = -1
    arithmetic = defaultdict(float, {every_axis: float(len(stage.reductions))})
    for expr in stage.generated_body:
        arithmetic[expr.axes] += cost_model.arithmetic([expr])
    return Facts(
        stage.extents,
        stage.reduced,
        tuple(uses),
        tuple(item for item in arithmetic.items() if item[1]),
        cost_model.arithmetic(stage.epilogue),
        sum(max(4, total.dtype.itemsize) for total in stage.reductions),
        any(x.attribute == "add" and x.dtype.kind == "f" for x in stage.reductions),
        memory_traffic(stage),
    )
