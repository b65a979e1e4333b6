"""Finds the blocks of a stage that are clear of every edge of a pad or a concatenation.

Those are most of a stencil's, and need no masks. So the body is generated twice: for them, with
each test's usual answer taken as given, and as it stands for the rest.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tracer.core.dtypes import BOOL, INT64

from ...codegen.builder import Kernel
from ...codegen.kernel_ir import Value
from ...codegen.points import Block, Environment, Point
from ...loop_ir.expressions import Expr, Index, bounds, walk
from ...loop_ir.stages import Stage
from ..schedule.register_tiles import Schedule
from .vectors import VectorEvaluator

# An answer is usual if this share of the blocks has it throughout.
_USUAL = 0.6


class _Run(NamedTuple):
    """Values of a test's index that all give one answer."""

    first: int
    last: int
    answer: bool


class Interior:
    def __init__(
        self, k: Kernel, stage: Stage, schedule: Schedule, environment: Environment
    ) -> None:
        self.k, self.environment = k, environment
        self.runs: dict[Expr, _Run] = {}
        steps = [min(schedule.step(axis), n) for axis, n in enumerate(stage.extents)]
        # A product's tile is too much code to have twice, and a scalar stage's tests are settled.
        for test in stage.body if schedule.vector_axis is not None and not stage.factors else ():
            if test.op == "inside" and (run := _usual_run(test, steps)):
                self.runs[test] = run

    def versions(self, block: Block) -> Iterator[VectorEvaluator]:
        """Open each branch that a block may take, and give the evaluator for it."""
        k = self.k
        usual = VectorEvaluator(k, self.environment, block)
        usual.given = {test: k.constant(run.answer, BOOL) for test, run in self.runs.items()}
        general = VectorEvaluator(k, self.environment, block)
        is_clear = k.constant(True, BOOL)
        for condition in sorted(self._conditions(block, general), key=lambda x: x.depth):
            if condition.op == "constant" and not condition.attribute:
                yield general
                return
            is_clear &= condition
        if is_clear.op == "constant":
            yield usual
            return
        with k.when(is_clear):
            yield usual
        with k.otherwise():
            yield general

    def _conditions(self, block: Block, evaluator: VectorEvaluator) -> Iterator[Value]:
        corner = Point(block, None, 1)
        for test, run in self.runs.items():
            index: Index = test.operands[0].attribute
            values: dict[Expr, Value] = {}
            evaluator.evaluate(walk(test.operands[0].operands), corner, values)
            start = evaluator.position(index, INT64, corner, values)
            back, forth = _reach(index, [span.length for span in block])
            if run.first > test.attribute.least:
                yield start > run.first - back - 1
            if run.last < test.attribute.greatest:
                yield start < run.last - forth + 1


def _reach(index: Index, lengths: list[int]) -> tuple[int, int]:
    """How far an index falls and rises, from the corner of a block."""
    low, high = bounds(Index(tuple(x for x in index.terms if isinstance(x[0], int))), lengths)
    return int(low), int(high)


def _usual_run(test: Expr, steps: list[int]) -> _Run | None:
    size, least, greatest = test.attribute
    if greatest - least == float("inf"):
        return None
    inside = _Run(max(least, 0), min(greatest, size - 1), True)
    runs = _Run(least, -1, False), inside, _Run(size, greatest, False)
    run = max(runs, key=lambda run: run.last - run.first)
    back, forth = _reach(test.operands[0].attribute, steps)
    edges = (run.first > least) + (run.last < greatest)
    clear = run.last - run.first + 1 - edges * (forth - back)
    return run if run.first <= run.last and clear >= _USUAL * (greatest - least + 1) else None
