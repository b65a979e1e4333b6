"""The learning rate: a number or a schedule, times a factor that the optimiser's state holds."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from tracer import numpy as tnp
from tracer import tree
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.numpy.promotion import cast, operand
from tracer.optim.base import (
    FINITE,
    POSITIVE,
    GradientTransformation,
    Scalar,
    Tree,
    Update,
    checked,
    map_trained,
    require_state,
    scalar_beside,
    weak,
)

__all__ = [
    "constant_schedule",
    "cosine_decay_schedule",
    "exponential_decay",
    "get_rate",
    "join_schedules",
    "linear_schedule",
    "piecewise_constant_schedule",
    "scale_by_learning_rate",
    "scale_rate",
    "warmup_cosine_decay_schedule",
]

Schedule: TypeAlias = Callable[[Any], Any]


class RateState(NamedTuple):
    count: Array  # type: ignore[assignment]
    """This counts the steps taken."""
    scale: Array
    """A step is the optimiser's rate times this, which is -1 times the factors of `scale_rate`.

    Files of format 1 hold it as a positive number, which includes a fixed rate.
    """
    rate: Array
    """This is the rate of the next step, if the optimiser that made this state takes it."""


@dataclass(frozen=True, eq=False)
class _RateUpdate:
    """This is the `update` of `scale_by_learning_rate`, as a pytree of its fixed rate."""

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
    """Multiply by `-learning_rate / (1 + decay * count)`, which turns a gradient into a step."""
    schedule = learning_rate if callable(learning_rate) else None
    fixed_rate = 1.0 if schedule else checked("learning_rate", learning_rate)
    update = _RateUpdate(fixed_rate, schedule, checked("decay", decay))

    def init(params: Tree) -> RateState:
        count = scalar_beside(params, 0, dtypes.INT64)
        return update.state_at(count, scalar_beside(params, -1.0, dtypes.FLOAT64))

    return GradientTransformation(init, update)


def fixed_rates(update: Update) -> list[Scalar]:
    """Return the fixed rates within an optimiser's `update`."""
    return [part.fixed_rate for part in _instances(_RateUpdate, update)]


def with_fixed_rates(update: Update, rates: Iterable[Scalar]) -> Update:
    """Return `update` with other fixed rates. If they are traced, one program serves them all."""
    remaining = iter(rates)
    return _map_instances(_RateUpdate, lambda x: replace(x, fixed_rate=next(remaining)), update)


def _instances(kind: type, root: Tree) -> list[Any]:
    return [x for x in tree.leaves(root, lambda x: type(x) is kind) if type(x) is kind]


def _map_instances(kind: type, f: Callable[[Any], Any], root: Tree) -> Tree:
    nodes, structure = tree.flatten(root, lambda x: type(x) is kind)
    return structure.unflatten(f(x) if type(x) is kind else x for x in nodes)


def get_rate(state: Tree) -> Array:
    """Return the rate of the next step from `state`, if the optimiser that made it takes it."""
    first, *others = _rates(state)
    if others:
        raise ValueError(
            f"Expected a state with one learning rate, got one with {1 + len(others)}.\n"
            "Pass the part that you mean, such as `state[0]`."
        )
    return weak(first.rate)


def scale_rate(state: Tree, factor: Scalar) -> Tree:
    """Return an optimiser's `state`, with the rate of every later step multiplied by `factor`."""
    _rates(state)
    by = checked("factor", factor)
    return _map_instances(RateState, lambda x: RateState(x.count, x.scale * by, x.rate * by), state)


def _rates(state: Tree) -> list[RateState]:
    if found := _instances(RateState, state):
        return found
    raise ValueError(
        f"Expected an optimiser's state with a learning rate, got {tree.structure(state)!r:.200}.\n"
        "Pass what `init` or `update` gave, of a chain that has `scale_by_learning_rate` in it."
    )


# Schedules are functions from the number of steps taken to a rate.


def _schedule(formula: Callable[[Array], Any]) -> Schedule:
    """Make a schedule that computes in float64, where counts are exact, and gives a weak float."""

    def schedule(count: Any) -> Array:
        steps = tnp.astype(operand(count), dtypes.FLOAT64)
        return cast(tnp.broadcast_to(formula(steps), steps.shape), dtypes.FLOAT64, weak=True)

    return schedule


def constant_schedule(value: Scalar) -> Schedule:
    """Return a schedule that gives `value` at every step."""
    value = checked("value", value, FINITE)
    return _schedule(lambda _: value)


def linear_schedule(
    init_value: Scalar, end_value: Scalar, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """Go in a straight line from `init_value` to `end_value`, and stay level before and after."""
    first, last = checked("init_value", init_value, FINITE), checked("end_value", end_value, FINITE)
    length = checked("transition_steps", transition_steps, POSITIVE)
    begin = checked("transition_begin", transition_begin)

    def formula(steps: Array) -> Array:
        done = tnp.clip((steps - begin) / length, 0, 1)
        return (1 - done) * first + done * last

    return _schedule(formula)


def exponential_decay(
    init_value: Scalar,
    transition_steps: int,
    decay_rate: Scalar,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: Scalar | None = None,
) -> Schedule:
    """Multiply by `decay_rate` every `transition_steps`, smoothly or not, until `end_value`."""
    first = checked("init_value", init_value, FINITE)
    length = checked("transition_steps", transition_steps, POSITIVE)
    ratio = checked("decay_rate", decay_rate, POSITIVE)
    begin = checked("transition_begin", transition_begin)
    last = None if end_value is None else checked("end_value", end_value, FINITE)

    def formula(steps: Array) -> Array:
        periods = tnp.maximum(steps - begin, 0) / length
        value = first * ratio ** (tnp.floor(periods) if staircase else periods)
        if last is None:
            return value
        return tnp.where(ratio < 1, tnp.maximum(value, last), tnp.minimum(value, last))

    return _schedule(formula)


def _cosine(first: Scalar, last: Scalar, length: Scalar, exponent: Scalar) -> Schedule:
    exponent = checked("exponent", exponent, POSITIVE)

    def formula(steps: Array) -> Array:
        left = (0.5 + 0.5 * tnp.cos(math.pi * tnp.clip(steps / length, 0, 1))) ** exponent
        return left * first + (1 - left) * last

    return _schedule(formula)


def cosine_decay_schedule(
    init_value: Scalar, decay_steps: int, alpha: Scalar = 0.0, exponent: Scalar = 1.0
) -> Schedule:
    """Follow half a cosine wave from `init_value` down to `alpha * init_value`, and stay there."""
    first = checked("init_value", init_value, FINITE)
    length = checked("decay_steps", decay_steps, POSITIVE)
    return _cosine(first, checked("alpha", alpha) * first, length, exponent)


def warmup_cosine_decay_schedule(
    init_value: Scalar,
    peak_value: Scalar,
    warmup_steps: int,
    decay_steps: int,
    end_value: Scalar = 0.0,
    exponent: Scalar = 1.0,
) -> Schedule:
    """Follow a line up to `peak_value`, and a cosine down to `end_value` at `decay_steps`."""
    peak, last = checked("peak_value", peak_value, FINITE), checked("end_value", end_value, FINITE)
    warmup = checked("warmup_steps", warmup_steps)
    length = checked("decay_steps", decay_steps) - warmup
    length = checked("decay_steps - warmup_steps", length, POSITIVE)
    span: Scalar = tnp.maximum(warmup, 1)
    rise = linear_schedule(init_value, peak, span)
    return join_schedules([rise, _cosine(peak, last, length, exponent)], [warmup])


def piecewise_constant_schedule(
    init_value: Scalar, boundaries_and_scales: Mapping[int, Scalar] | None = None
) -> Schedule:
    """Multiply `init_value` by the scale of each boundary that the count has reached."""
    first = checked("init_value", init_value, FINITE)
    changes = [
        (checked("boundary", boundary), checked("scale", scale))
        for boundary, scale in dict(boundaries_and_scales or {}).items()
    ]

    def formula(steps: Array) -> Any:
        value = tnp.full_like(steps, first)
        for boundary, scale in changes:
            value = tnp.where(steps < boundary, value, value * scale)
        return value

    return _schedule(formula)


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Follow one schedule after another. Each takes over at a boundary, and counts from 0 there."""
    schedules, starts = list(schedules), [checked("boundary", start) for start in boundaries]
    if not all(map(callable, schedules)):
        raise TypeError(
            f"`schedules` must be functions of the count, got {schedules!r:.100}.\n"
            "Write a fixed rate as `constant_schedule(rate)`."
        )
    if len(starts) != len(schedules) - 1:
        raise ValueError(
            "Expected a boundary between each schedule and the next, got "
            f"{len(schedules)} schedule(s) and {len(starts)} in `boundaries`."
        )
    if any(later < earlier for earlier, later in itertools.pairwise(starts)):
        raise ValueError(f"`boundaries` must be in rising order, got {list(boundaries)}.")

    def formula(steps: Array) -> Any:
        value: Any = 0.0
        for start, schedule in zip([0, *starts], schedules, strict=True):
            count = tnp.astype(tnp.maximum(steps - start, 0), dtypes.INT64)
            value = tnp.where(steps < start, value, schedule(count))
        return value

    return _schedule(formula)
