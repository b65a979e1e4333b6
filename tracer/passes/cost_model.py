"""The tuning constants of the passes on the graph IR, which each target's `CostModel` inherits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GraphCosts:
    """Any positive values give a correct program. They change only its speed and its rounding."""
