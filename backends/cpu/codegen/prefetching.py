"""Asks early for memory that the processor cannot foresee a stage needing."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tracer.core.dtypes import INT64

from ...codegen.builder import Kernel
from ...codegen.host import CACHE_LINE
from ...codegen.kernel_ir import Value
from ...codegen.points import Block, Environment, Point
from ...loop_ir.expressions import Access, Expr, Index, constant, load, position, walk
from ...loop_ir.stages import Stage, Store, rewrite
from .. import cost_model
from ..schedule.register_tiles import Schedule, stride
from .vectors import VectorEvaluator

_MOST_LINES = 8
# A gather asks for as many rows ahead as make this many bytes, within these limits.
_BYTES_AHEAD = 2048
_ROWS_AHEAD = 2, 16


class Prefetcher:
    def __init__(
        self, k: Kernel, stage: Stage, schedule: Schedule, environment: Environment
    ) -> None:
        self.k, self.stage, self.environment = k, stage, environment
        self.cursors = [(k.variable(start), nbytes) for start, nbytes in environment.ahead]
        self.axis = schedule.vector_axis
        self.later_rows = list(self._later_rows(schedule))
        self.endings = self._endings()

    def during(self, block: Block, points: Iterable[Point]) -> None:
        """For a step of the body: its share of the chain's next tile, and rows to be gathered."""
        for cursor, nbytes in self.cursors:
            share = -(-nbytes * math.prod(span.length for span in block) // self.stage.volume)
            start = cursor.get()
            for line in range(0, min(share, _MOST_LINES * CACHE_LINE), CACHE_LINE):
                self.k.prefetch(self.k.offset(start, line))
            cursor.set(self.k.offset(start, share))
        self._fetch(self.later_rows, block, points)

    def before_sums(self, block: Block, points: Iterable[Point]) -> None:
        """What a product's tile ends in arrives while it is summed."""
        self._fetch(self.endings, block, points)

    def _fetch(self, accesses: list[Access], block: Block, points: Iterable[Point]) -> None:
        evaluator = VectorEvaluator(self.k, self.environment, block)
        for point in points if accesses else ():
            assert self.axis is not None
            along = point.spans[self.axis].offset - block[self.axis].offset
            for access in accesses:
                if along * access.buffer.dtype.itemsize % CACHE_LINE == 0:
                    values: dict[Expr, Value] = {}
                    evaluator.evaluate(walk(access.operands), point, values)
                    self.k.prefetch(evaluator.address(access, point, values)[0])

    def _is_distant_run(self, access: Access, nbytes: int) -> bool:
        axis = self.axis
        if axis is None or access.buffer.nbytes <= nbytes or stride(access, axis) != 1:
            return False
        return not any(x.axes >> axis & 1 for x in access.operands)

    def _endings(self) -> list[Access]:
        stage = self.stage
        if not stage.factors or self.axis in stage.reduced:
            return []
        loads = [expr.attribute for expr in stage.epilogue if expr.op == "load"]
        ends = [*loads, *(store.access for store in stage.stores if store.is_late)]
        distant = [x for x in ends if self._is_distant_run(x, cost_model.PAST_L2_BYTES)]
        return [*{(x.buffer.storage, x.indices): x for x in distant}.values()]

    def _later_rows(self, schedule: Schedule) -> Iterator[Access]:
        """Each gather of distant rows, as it will be some rows on."""
        stage = self.stage
        for access in stage.loads:
            rows = [a for a in schedule.order if any(x.axes >> a & 1 for x in access.operands)]
            is_masked = access.mask and access != stage.stores[0].access
            if is_masked or not rows or not self._is_distant_run(access, cost_model.FAR_BYTES):
                continue
            assert self.axis is not None
            row_bytes = stage.extents[self.axis] * access.buffer.dtype.itemsize
            count = min(max(_BYTES_AHEAD // row_bytes, _ROWS_AHEAD[0]), _ROWS_AHEAD[1])
            later = position(Index(((rows[-1], 1),), count), INT64)
            last = constant(stage.extents[rows[-1]] - 1, INT64)
            within = Index.of(Expr("minimum", [later, last], INT64, {}))
            alone = replace(stage, stores=[Store(access, load(access))])
            yield rewrite(alone, {rows[-1]: within})[0].access
