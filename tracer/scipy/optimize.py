"""`minimize`, by BFGS with a line search for the strong Wolfe conditions.

The methods are those of chapters 3 and 6 in Nocedal and Wright's "Numerical optimization".
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tracer import numpy as tnp
from tracer.autodiff.api import value_and_grad
from tracer.control_flow.api import while_loop
from tracer.core import tree
from tracer.core.array import Array
from tracer.numpy.arguments import require_choice, vector
from tracer.numpy.promotion import ArrayLike, as_float, cast

__all__ = ["OptimizeResults", "minimize"]

# A step must gain this share of what the slope promises, and leave at most this share of the slope.
_DECREASE, _CURVATURE = 1e-4, 0.9


class OptimizeResults(NamedTuple):
    """This is where `minimize` ended, with its counts of evaluations and of iterations."""

    x: Array
    success: Array
    status: Array
    """It is 0 on success, 1 after `maxiter` iterations, and 3 if a line search found no step."""
    fun: Array
    jac: Array
    hess_inv: Array
    nfev: Array
    njev: Array
    nit: Array


class _Point(NamedTuple):
    """This is the function, a `step` along a line."""

    step: Array
    value: Array
    gradient: Array
    slope: Array


def _choose(condition: Array, x: Any, otherwise: Any) -> Any:
    return tree.map(lambda a, b: tnp.where(condition, a, b), x, otherwise)


def minimize(
    fun: Callable[..., Any],
    x0: ArrayLike,
    args: tuple[Any, ...] = (),
    *,
    method: str,
    tol: float | None = None,
    options: Mapping[str, Any] | None = None,
) -> OptimizeResults:
    """Minimise the scalar `fun(x, *args)` over a vector `x`, from `x0`. `method` is "BFGS".

    It succeeds once the gradient's `norm`, by default its largest element, is at most `gtol` or
    `tol`. Those are `options`, as are `maxiter` and `line_search_maxiter`.
    """
    require_choice("minimize", "method", str(method).upper(), ["BFGS"])
    if not isinstance(args, tuple):
        raise TypeError(f"minimize needs a tuple of `args`, got {type(args).__name__}.")
    start = as_float(vector("minimize", tnp.asarray(x0), " as `x0`")).with_weak(False)
    settings = {"gtol": 1e-5 if tol is None else tol, "norm": math.inf, "line_search_maxiter": 30}
    settings["maxiter"] = 200 * len(start)
    for name, value in (options or {}).items():
        require_choice("minimize", "options", name, settings)
        settings[name] = settings[name] if value is None else value
    return _bfgs(value_and_grad(lambda x: fun(x, *args)), start, **settings)


def _bfgs(evaluate: Callable[[Array], Any], x0: Array, **settings: Any) -> OptimizeResults:
    def finished(state: OptimizeResults, is_stuck: Any) -> OptimizeResults:
        is_flat = tnp.linalg.norm(state.jac, settings["norm"]) <= settings["gtol"]
        success = is_flat & tnp.isfinite(state.fun)
        return state._replace(success=success, status=tnp.where(success, 0, 1 + 2 * is_stuck))

    def step(state: OptimizeResults) -> OptimizeResults:
        direction = -state.hess_inv @ state.jac

        def at(length: Array) -> _Point:
            value, gradient = evaluate(state.x + length * direction)
            return _Point(length, cast(value, x0.dtype), gradient, gradient @ direction)

        here = _Point(tnp.zeros((), x0.dtype), state.fun, state.jac, state.jac @ direction)
        # Until the Hessian has been estimated, a whole step could be of any size.
        first = tnp.where(state.nit == 0, tnp.minimum(1, 1 / tnp.linalg.norm(direction)), 1)
        best, count = _line_search(at, here, first, settings["line_search_maxiter"])
        is_stuck = best.step == 0
        move = tnp.where(is_stuck, 0, best.step * direction)
        inverse = _updated(state.hess_inv, move, best.gradient - state.jac)
        state = state._replace(
            x=state.x + move, fun=best.value, jac=best.gradient, hess_inv=inverse
        )
        counts = {"nfev": state.nfev + count, "njev": state.njev + count, "nit": state.nit + 1}
        return finished(state._replace(**counts), is_stuck)

    value, gradient = evaluate(x0)
    identity, zero = tnp.eye(len(x0), dtype=x0.dtype), tnp.zeros((), int)
    start = OptimizeResults(
        x0, zero, zero, cast(value, x0.dtype), gradient, identity, zero + 1, zero + 1, zero
    )
    result: OptimizeResults = while_loop(
        lambda state: (state.status == 1) & (state.nit < settings["maxiter"]),
        step,
        finished(start, False),
    )
    return result


def _updated(inverse: Array, move: Array, change: Array) -> Array:
    """Return the next estimate of the inverse Hessian, unless it would not be positive definite."""
    curvature, image = move @ change, inverse @ change
    along = move / curvature
    crossed = tnp.outer(along, image)
    update = (curvature + change @ image) * tnp.outer(along, along) - crossed - crossed.T
    return tnp.where(curvature > 0, inverse + update, inverse)


def _line_search(
    at: Callable[[Array], _Point], origin: _Point, first: Array, most: int
) -> tuple[_Point, Array]:
    """Return the best point that was found, or else `origin`, and how many were tried.

    A good step lies between `low`, the best so far, and `high`, which is at first infinitely far.
    """
    # Near a minimum the values differ only by rounding, and then the slopes alone decide.
    noise = 4 * float(np.finfo(origin.value.dtype).eps) * abs(origin.value)

    def step(state: Any) -> Any:
        low, high, length, _, count = state
        trial = at(length)
        limit = tnp.minimum(origin.value + _DECREASE * length * origin.slope, low.value)
        is_better = (trial.value <= limit + noise) & tnp.isfinite(trial.slope)
        is_found = is_better & (abs(trial.slope) <= -_CURVATURE * origin.slope)
        has_passed = (trial.slope > 0) == (high.step > low.step)
        high = _choose(is_better, _choose(has_passed, low, high), trial)
        low = _choose(is_better, trial, low)
        length = tnp.where(tnp.isinf(high.step), 4 * length, _between(low, high))
        return low, high, length, is_found, count + 1

    start = origin, origin._replace(step=origin.step + math.inf), first, False, 0
    best, *_, count = while_loop(lambda state: ~state[3] & (state[4] < most), step, start)
    return best, count


def _between(low: _Point, high: _Point) -> Array:
    """Return the step at the least of a parabola through two points, but not too near to either."""
    width = high.step - low.step
    fall = -low.slope * width
    share = fall / (2 * (high.value - low.value + fall))
    return low.step + width * tnp.where(share > 0.1, tnp.minimum(share, 0.9), 0.1)
