"""The tuning constants of lowering and of the shared passes on the loop IR."""

from dataclasses import dataclass

from tracer.passes.cost_model import GraphCosts


@dataclass(frozen=True)
class LoopCosts(GraphCosts):
    """Each target's `CostModel` inherits these."""
