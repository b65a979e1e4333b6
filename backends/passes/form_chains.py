"""Tile-level fusion: group steps into chains, which run tile by tile along a shared axis.

    m = max(x, 1); y = exp(x - m)    becomes    for tile: m = max(x[tile], 1); y[tile] = exp(...)

Softmax, a layer norm or a whole small network with its gradient becomes one chain along the batch
axis. The grouping is greedy, and the same for every target. A target says how each step can be
tiled and what a group costs, and makes its own kind of `Chain` of each group.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from ..loop_ir.expressions import Buffer
from ..loop_ir.steps import Step
from .clusters import clusters_of, in_order, merge_neighbours
from .tile import Tiling, join_all


@dataclass(eq=False)
class Group(ABC):
    """A group is a chain in the making. It keeps every tiling open that suits all of its steps."""

    steps: list[Step]
    tilings: list[Tiling]

    # A group enters the dependence graph as one step, and its cluster tracks the later ones.
    @property
    def reads(self) -> Sequence[Buffer]:
        return self.steps[0].reads

    @property
    def writes(self) -> Sequence[Buffer]:
        return self.steps[0].writes

    @property
    @abstractmethod
    def cost(self) -> float:
        """Return the estimated time with the best tiling, or infinity if none will do."""

    @abstractmethod
    def followed_by(self, later: Self, tilings: list[Tiling]) -> Self:
        """Return a group of the steps of both, which these tilings suit."""


_Group = TypeVar("_Group", bound=Group)


def join_groups(
    groups: Sequence[_Group],
    rounds: Sequence[Callable[[_Group, _Group], bool]],
    longest: int,
    smallest_shared: int,
    *,
    saving: float = 0,
    tolerance: float = 1,
) -> list[_Group]:
    """Join groups that use the same memory for as long as it pays, and return them in order.

    Each of the `rounds` says which pairs may be tried in it. Joining pays if the cost is at most
    `tolerance` times that of the parts and the `saving`, which is an overhead that they lose.
    """

    def join(first: _Group, later: _Group) -> _Group | None:
        is_short = len(first.steps) + len(later.steps) <= longest
        if not is_short or not (tilings := join_all(first.tilings, later.tilings)):
            return None
        both = first.followed_by(later, tilings)
        apart = (first.cost + saving + later.cost) * tolerance
        return both if both.cost <= apart and both.cost < math.inf else None

    clusters = clusters_of(groups)
    for may_join in rounds:
        merge_neighbours(clusters, join, smallest_shared, may_join)
    return in_order(clusters)
