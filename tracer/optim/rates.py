"""The learning rate: the optimiser's own, times a factor that its state holds."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tracer import numpy as tnp
from tracer import tree
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.optim.arguments import Scalar, checked
from tracer.optim.base import (
    GradientTransformation,
    Tree,
    Update,
    map_trained,
    require_state,
    scalar_beside,
    weak,
)
from tracer.optim.schedules import Schedule


class RateState(NamedTuple):
    count: Array  # type: ignore[assignment]
    """The steps taken."""
    scale: Array
    """What multiplies the optimiser's rate to give a step: -1, times the factors of `scale_rate`.

    Files of format 1 hold it as a positive number, which includes a fixed rate.
    """
    rate: Array
    """The rate of the next step, if the optimiser that made this state takes it."""


@dataclass(frozen=True, eq=False)
class _RateUpdate:
    """The `update` of `scale_by_learning_rate`."""

    fixed_rate: Scalar
    """This is 1 if there is a schedule."""
    schedule: Schedule | None
    decay: Scalar

    def __call__(self, updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, RateState]:
        require_state(state, RateState)
        # A positive scale is of format 1, so this optimiser's rate is taken to be in it already.
        included = self.fixed_rate + (self.fixed_rate == 0)
        scale = tnp.where(state.scale > 0, state.scale / -included, state.scale)
        step = weak(-self.state_at(state.count, scale).rate)
        return map_trained(lambda x: step * x, updates), self.state_at(state.count + 1, scale)

    def state_at(self, count: Array, scale: Array) -> RateState:
        rate = -scale * (self.schedule(count) if self.schedule else self.fixed_rate)
        if rate.shape != scale.shape:
            raise ShapeError(f"A schedule must give one number for a count, got {rate.type}.")
        if isinstance(self.decay, Array) or self.decay:
            rate = rate / (1 + self.decay * tnp.astype(count, dtypes.FLOAT64))
        return RateState(count, scale, rate)


tree.register_dataclass(_RateUpdate, ["fixed_rate"], ["schedule", "decay"])


def scale_by_learning_rate(
    learning_rate: Scalar | Schedule, *, decay: Scalar = 0.0
) -> GradientTransformation:
    """Multiplies by `-learning_rate / (1 + decay * count)`, which turns a gradient into a step."""
    schedule = learning_rate if callable(learning_rate) else None
    fixed_rate = 1.0 if schedule else checked("learning_rate", learning_rate)
    update = _RateUpdate(fixed_rate, schedule, checked("decay", decay))

    def init(params: Tree) -> RateState:
        count = scalar_beside(params, 0, dtypes.INT64)
        return update.state_at(count, scalar_beside(params, -1.0, dtypes.FLOAT64))

    return GradientTransformation(init, update)


def fixed_rates(update: Update) -> list[Scalar]:
    """Return the fixed rates within an optimiser's `update`."""
    return [part.fixed_rate for part in tree.leaves(update, _has_rate) if _has_rate(part)]


def with_fixed_rates(update: Update, rates: Iterable[Scalar]) -> Update:
    """Return `update` with other fixed rates. If they are traced, one program serves them all."""
    remaining = iter(rates)

    def changed(part: Any) -> Any:
        return replace(part, fixed_rate=next(remaining)) if _has_rate(part) else part

    return tree.map(changed, update, is_leaf=_has_rate)


def _has_rate(part: Any) -> bool:
    return isinstance(part, _RateUpdate)


def get_rate(state: Tree) -> Array:
    """The rate of the next step from `state`, if the optimiser that made it takes that step."""
    first, *others = _rates(state)
    if others:
        raise ValueError(
            f"Expected a state with one learning rate, got one with {1 + len(others)}.\n"
            "Pass the part that you mean, such as `state[0]`."
        )
    return weak(first.rate)


def scale_rate(state: Tree, factor: Scalar) -> Tree:
    """An optimiser's `state`, with the rate of every later step multiplied by `factor`."""
    _rates(state)
    factor = checked("factor", factor)

    def scaled(node: Any) -> Any:
        if not _is_rate(node):
            return node
        return RateState(node.count, node.scale * factor, node.rate * factor)

    return tree.map(scaled, state, is_leaf=_is_rate)


def _is_rate(node: Any) -> bool:
    return isinstance(node, RateState)


def _rates(state: Tree) -> list[RateState]:
    if found := list(filter(_is_rate, tree.leaves(state, _is_rate))):
        return found
    raise ValueError(
        f"Expected an optimiser's state with a learning rate, got {tree.structure(state)!r:.200}.\n"
        "Pass what `init` or `update` gave, of a chain that has `scale_by_learning_rate` in it."
    )
