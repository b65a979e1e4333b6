"""`odeint`: Dormand and Prince's adaptive Runge-Kutta method, with gradients by the adjoint method.

The method, its interpolant and the first step are those of sections II.4 to II.6 in Hairer, Nørsett
and Wanner's "Solving ordinary differential equations I".
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracer import numpy as tnp
from tracer.autodiff.api import vjp
from tracer.autodiff.closures import closure_convert
from tracer.autodiff.custom import custom_vjp
from tracer.control_flow.api import scan, while_loop
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.dtypes import real_of
from tracer.core.errors import ShapeError
from tracer.core.tracing import current_trace
from tracer.numpy.arguments import require, vector
from tracer.numpy.promotion import ArrayLike, as_float, as_inexact

__all__ = ["odeint"]

# Each stage has its time, and the weights of the earlier slopes. The last one is the step's end.
_STAGES = (
    (1 / 5, (1 / 5,)),
    (3 / 10, (3 / 40, 9 / 40)),
    (4 / 5, (44 / 45, -56 / 15, 32 / 9)),
    (8 / 9, (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729)),
    (1, (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656)),
    (1, (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)),
)
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
# These weights give what the interpolant adds to the cubic through both ends and their slopes.
_BULGE = (
    -12715105075 / 11282082432,
    0,
    87487479700 / 32700410799,
    -10690763975 / 1880347072,
    701980252875 / 199316789632,
    -1453857185 / 822651844,
    69997945 / 29380423,
)

Field = Callable[[Any, Array], Any]
"""`(y, t) -> dy/dt`"""


class _Limits(NamedTuple):
    rtol: float
    atol: float
    mxstep: float
    hmax: float


class _Step(NamedTuple):
    """This is the last step that was accepted, which ends at `time` with `y` and its `slope`."""

    time: Array
    y: Any
    slope: Any
    length: Array
    before: Any
    slope_before: Any
    bulge: Any


def odeint(
    func: Callable[..., Any],
    y0: Any,
    t: ArrayLike,
    *args: Any,
    rtol: float = 1.4e-8,
    atol: float = 1.4e-8,
    mxstep: float = math.inf,
    hmax: float = math.inf,
) -> Any:
    """Integrate `dy/dt = func(y, t, *args)` from the pytree `y0`, and stack `y` at the times `t`.

    The times must not decrease. No step is longer than `hmax`. The result is NaN from where the
    steps become too short to advance, or more than `mxstep` of them are tried between two times.
    Reverse mode integrates backwards from each of the times. There is no forward mode.
    """
    y0 = tree.map(lambda leaf: as_inexact(tnp.asarray(leaf)), y0)
    times = as_float(vector("odeint", tnp.asarray(t), " of times as `t`"))
    if not len(times):
        raise ShapeError("odeint needs the time of `y0` first in `t`, got no times.")
    require(times[1:] >= times[:-1], "odeint needs times that do not decrease.")
    y0, times = tree.map(lambda x: x.with_weak(False), (y0, times))

    def field(y: Any, time: Array) -> Any:
        slope = tree.map(
            lambda x, dx: tnp.asarray(dx, x.dtype), y, _as_like(func(y, time, *args), y)
        )
        shapes, found = (tree.map(tnp.shape, x) for x in (y, slope))
        if found != shapes:
            raise ShapeError(
                f"odeint needs a `func` with the shapes of `y0`, {shapes}, got {found}."
            )
        return slope

    limits = _Limits(rtol, atol, mxstep, hmax)
    if current_trace() is None:
        return _integrate(field, limits, y0, times)
    converted, values = closure_convert(field, y0, times[0])
    return _differentiable(converted, limits, y0, times, values)


def _as_like(slope: Any, y: Any) -> Any:
    """Return a slope in the containers of `y`, since users mix lists, tuples and arrays."""
    if isinstance(y, tuple | list) and isinstance(slope, tuple | list | Array):
        leaves = tree.leaves(list(slope))
        if len(leaves) == len(tree.leaves(y)):
            return tree.structure(y).unflatten(leaves)
    return slope


def _combined(weights: Sequence[Any], terms: Sequence[Any]) -> Any:
    """Return a weighted sum of trees, in the dtypes of the first."""

    def total(*leaves: Array) -> Array:
        pairs = zip(weights, leaves, strict=True)
        used = [tnp.asarray(w, real_of(x.dtype)) * x for w, x in pairs if isinstance(w, Array) or w]
        return functools.reduce(tnp.add, used)

    return tree.map(total, *terms)


def _size(x: Any, a: Any, b: Any, limits: _Limits) -> Array:
    """Return the root mean square of `x`, in units of the error allowed between `a` and `b`."""

    def squares(x: Array, a: Array, b: Array) -> Array:
        allowed = limits.atol + limits.rtol * tnp.maximum(abs(a), abs(b))
        return tnp.sum(tnp.square(tnp.where(x == 0, 0, abs(x) / allowed)))

    count = sum(leaf.size for leaf in tree.leaves(x))
    return tnp.sqrt(sum(tree.leaves(tree.map(squares, x, a, b))) / max(count, 1))


@np.errstate(all="ignore")
def _first_length(field: Field, limits: _Limits, y: Any, slope: Any, time: Array) -> Array:
    """Guess a step's length from the sizes of `y` and of its first two derivatives."""
    size, speed = _size(y, y, y, limits), _size(slope, y, y, limits)
    is_usable = (size > 1e-5) & (speed > 1e-5) & tnp.isfinite(speed)
    short = tnp.asarray(tnp.where(is_usable, 0.01 * size / speed, 1e-6), time.dtype)
    later = field(_combined([1, short], [y, slope]), time + short)
    rate = tnp.maximum(speed, _size(_combined([1, -1], [later, slope]), y, y, limits) / short)
    length = tnp.where((rate > 1e-15) & tnp.isfinite(rate), (0.01 / rate) ** 0.2, short)
    # A step must also be long enough to change the time.
    length = tnp.maximum(tnp.minimum(100 * short, length), 16 * abs(tnp.spacing(time)))
    return tnp.asarray(tnp.minimum(length, limits.hmax), time.dtype)


def _attempt(field: Field, limits: _Limits, last: _Step, wanted: Array) -> tuple[_Step, Array]:
    """Try a step, and return the last one that was accepted and the length to try next."""
    length = (last.time + wanted) - last.time  # The time's rounding must not add up.
    slopes = [last.slope]
    for share, weights in _STAGES:
        y = _combined([1, length], [last.y, _combined(weights, slopes)])
        slopes.append(field(y, last.time + share * length))
    error = length * _size(_combined(_ERROR, slopes), last.y, y, limits)
    step = _Step(
        last.time + length, y, slopes[-1], length, last.y, last.slope, _combined(_BULGE, slopes)
    )
    # A NaN error, as from a step out of the field's domain, shortens the step most.
    growth = tnp.minimum(tnp.fmax(0.9 * error**-0.2, 0.2), 10)
    kept = tree.map(lambda new, old: tnp.where(error <= 1, new, old), step, last)
    return kept, tnp.asarray(tnp.minimum(wanted * growth, limits.hmax), wanted.dtype)


def _interpolated(step: _Step, time: Array) -> Any:
    """Return the solution at a time within the step, or NaN at one that it has not reached."""
    left = tnp.where(time <= step.time, (step.time - time) / step.length, math.nan)
    done = 1 - left
    both = step.length * left * done
    rise = _combined([1, -1], [step.y, step.before])
    weights = [1, -left * left * (1 + 2 * done), both * left, -both * done, both * left * done]
    return _combined(weights, [step.y, rise, step.slope_before, step.slope, step.bulge])


def _integrate(field: Field, limits: _Limits, y0: Any, times: Array) -> Any:
    def until(state: tuple[_Step, Array], time: Array) -> tuple[Any, Any]:
        def goes_on(inner: Any) -> Any:
            last, length, tries = inner
            return (last.time < time) & (last.time + length > last.time) & (tries < limits.mxstep)

        def advance(inner: Any) -> Any:
            last, length, tries = inner
            # The field is never asked about a time beyond the last, where it may not be defined.
            return *_attempt(
                field, limits, last, tnp.minimum(length, times[-1] - last.time)
            ), tries + 1

        last, length, _ = while_loop(goes_on, advance, (*state, 0))
        return (last, tnp.where(last.time < time, 0, length)), _interpolated(last, time)

    slope, zeros = field(y0, times[0]), tree.map(tnp.zeros_like, y0)
    first = _Step(times[0], y0, slope, tnp.ones_like(times[0]), y0, zeros, zeros)
    return scan(until, (first, _first_length(field, limits, y0, slope, times[0])), times)[1]


@functools.partial(custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(field: Any, limits: _Limits, y0: Any, times: Array, values: list[Array]) -> Any:
    return _integrate(lambda y, time: field(y, time, *values), limits, y0, times)


def _forward(field: Any, limits: _Limits, y0: Any, times: Any, values: list[Any]) -> Any:
    varying = [x.perturbed for x in values]
    y0, times, values = tree.map(lambda x: x.value, (y0, times, values))
    ys = _differentiable(field, limits, y0, times, values)
    return ys, (ys, times, values, varying)


def _backward(field: Any, limits: _Limits, residuals: Any, cotangents: Any) -> Any:
    """Integrate `y`, its adjoint and the varying values' cotangents from each time to the last."""
    ys, times, values, varying = residuals
    chosen = [x if varies else None for x, varies in zip(values, varying, strict=True)]

    def at(y: Any, time: Array, given: list[Any]) -> Any:
        return field(
            y, time, *[x if new is None else new for x, new in zip(values, given, strict=True)]
        )

    def backwards(state: Any, negated: Array) -> Any:
        y, adjoint, _ = state
        slope, pull_back = vjp(lambda y, given: at(y, -negated, given), y, chosen)
        return tree.map(tnp.negative, slope), *pull_back(adjoint)

    def rate(y: Any, time: Array, cotangent: Any) -> Array:
        """Return how quickly the loss changes as `y` follows the field."""
        products = tree.map(lambda a, b: tnp.real(tnp.sum(a * b)), at(y, time, chosen), cotangent)
        return tnp.asarray(sum(tree.leaves(products)), times.dtype)

    def interval(state: Any, row: Any) -> tuple[Any, Array]:
        (adjoint, totals), (y, cotangent, time, earlier) = state, row
        start = y, tree.map(tnp.add, adjoint, cotangent), totals
        path = _integrate(backwards, limits, start, -tnp.stack([time, earlier]))
        return tree.map(lambda x: x[1], path[1:]), rate(y, time, cotangent)

    (y0, first), later = (
        tree.map(lambda x, i=i: x[i], (ys, cotangents)) for i in (0, slice(1, None))
    )
    start, rows = tree.map(tnp.zeros_like, (y0, chosen)), (*later, times[1:], times[:-1])
    (adjoint, totals), rates = scan(interval, start, rows, reverse=True)
    by_time = tnp.concatenate([-rate(y0, times[0], adjoint)[None], rates])
    return tree.map(tnp.add, adjoint, first), by_time, totals


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
