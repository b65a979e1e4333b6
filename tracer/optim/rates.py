"""The learning rate, which is held in the state so that changing it compiles nothing."""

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
    """What multiplies the schedule and the decay. A fixed rate is all scale."""
    rate: Array
    """The rate of the next step."""


def scale_by_learning_rate(
    learning_rate: Scalar | Schedule, *, decay: Scalar = 0.0
) -> GradientTransformation:
    """Multiplies by `-learning_rate / (1 + decay * count)`, which turns a gradient into a step."""
    schedule = learning_rate if callable(learning_rate) else None
    first_scale = 1.0 if schedule else checked("learning_rate", learning_rate)
    decay = checked("decay", decay)

    def state_at(count: Array, scale: Array) -> RateState:
        rate = scale * (schedule(count) if schedule else 1.0)
        if rate.shape != scale.shape:
            raise ShapeError(f"A schedule must give one number for a count, got {rate.type}.")
        if isinstance(decay, Array) or decay:
            rate = rate / (1 + decay * tnp.astype(count, dtypes.FLOAT64))
        return RateState(count, scale, rate)

    def init(params: Tree) -> RateState:
        count = scalar_beside(params, 0, dtypes.INT64)
        return state_at(count, scalar_beside(params, first_scale, dtypes.FLOAT64))

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, RateState]:
        require_state(state, RateState)
        step = weak(-state.rate)
        return map_trained(lambda x: step * x, updates), state_at(state.count + 1, state.scale)

    return GradientTransformation(init, update)


def get_rate(state: Tree) -> Array:
    """The rate that the next step from an optimiser's `state` will use."""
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
