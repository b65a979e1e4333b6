"""Schedules: functions from the number of steps taken to a rate."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tracer import numpy as tnp
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.numpy.promotion import cast, operand
from tracer.optim.arguments import FINITE, POSITIVE, Scalar, checked

Schedule: TypeAlias = Callable[[Any], Any]


def _schedule(formula: Callable[[Array], Any]) -> Schedule:
    """Computes in float64, where counts are exact, and gives a weak float, which widens nothing."""

    def schedule(count: Any) -> Array:
        steps = tnp.astype(operand(count), dtypes.FLOAT64)
        return cast(tnp.broadcast_to(formula(steps), steps.shape), dtypes.FLOAT64, weak=True)

    return schedule


def constant_schedule(value: Scalar) -> Schedule:
    """`value` at every step."""
    value = checked("value", value, FINITE)
    return _schedule(lambda _: value)


def linear_schedule(
    init_value: Scalar, end_value: Scalar, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """A straight line from `init_value` to `end_value`, and level before and after it."""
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
    """Multiplies by `decay_rate` every `transition_steps`, smoothly or not, until `end_value`."""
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
    """Half a cosine wave from `init_value` down to `alpha * init_value`, where it stays."""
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
    """A line up to `peak_value`, and a cosine that is down to `end_value` at `decay_steps`."""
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
    """`init_value`, times the scale of each boundary that the count has reached."""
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
    """One schedule after another. Each takes over at a boundary, and counts from 0 there."""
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
