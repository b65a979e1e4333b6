"""The optimisers, with Optax's defaults, and the gradient transformations that they chain."""

from collections.abc import Callable
from typing import NamedTuple

from tracer import numpy as tnp
from tracer import tree
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.tree import broadcast_prefix
from tracer.nn.training import State, is_state
from tracer.numpy.promotion import cast, operand
from tracer.optim.base import (
    FRACTION,
    POSITIVE,
    GradientTransformation,
    Scalar,
    Tree,
    chain,
    checked,
    map_trained,
    require_state,
    scalar_beside,
    weak,
)
from tracer.optim.rates import Schedule, scale_by_learning_rate

__all__ = [
    "adam",
    "adamw",
    "add_decayed_weights",
    "clip",
    "clip_by_global_norm",
    "global_norm",
    "rmsprop",
    "scale_by_adam",
    "scale_by_rms",
    "sgd",
    "trace",
]


# The names of these fields are in every saved state, so they cannot change.
class TraceState(NamedTuple):
    trace: Tree


class ScaleByRmsState(NamedTuple):
    nu: Tree


class ScaleByAdamState(NamedTuple):
    count: Array  # type: ignore[assignment]  # Optax's name, which hides a tuple's method
    mu: Tree
    nu: Tree


def _zero_moments(params: Tree) -> Tree:
    """Return zeros for each trained array, and an empty `nn.State` for the others."""
    return map_trained(tnp.zeros_like, params, untrained=lambda _: State(None))


def _next_moments(function: Callable[..., Array], moments: Tree, updates: Tree) -> Tree:
    return map_trained(function, moments, updates, untrained=lambda empty: empty)


def trace(decay: Scalar, nesterov: bool = False) -> GradientTransformation:
    """Add momentum: `v = g + decay * v`. The update is `v`, or with `nesterov`, `g + decay * v`."""
    decay = checked("decay", decay, FRACTION)

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, TraceState]:
        require_state(state, TraceState)
        velocity = _next_moments(lambda v, g: g + decay * v, state.trace, updates)
        updates = map_trained(lambda g, v: g + decay * v if nesterov else v, updates, velocity)
        return updates, TraceState(velocity)

    return GradientTransformation(lambda params: TraceState(_zero_moments(params)), update)


def _mean_squares(decay: Scalar, means: Tree, updates: Tree) -> Tree:
    return _next_moments(lambda nu, g: decay * nu + (1 - decay) * g * g, means, updates)


def _root(squares: Array) -> Array:
    """Return the square root, with slope 0 at 0, where the squares vanish faster than it rises."""
    return tnp.where(squares == 0, 0, tnp.sqrt(squares))


def scale_by_rms(
    decay: Scalar = 0.9, eps: Scalar = 1e-8, *, eps_in_sqrt: bool = True
) -> GradientTransformation:
    """Divide by the root of a running mean of squares."""
    decay, eps = checked("decay", decay, FRACTION), checked("eps", eps)

    def scaled(g: Array, nu: Array) -> Array:
        return g / (tnp.sqrt(nu + eps) if eps_in_sqrt else _root(nu) + eps)

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, ScaleByRmsState]:
        require_state(state, ScaleByRmsState)
        nu = _mean_squares(decay, state.nu, updates)
        return map_trained(scaled, updates, nu), ScaleByRmsState(nu)

    return GradientTransformation(lambda params: ScaleByRmsState(_zero_moments(params)), update)


def scale_by_adam(
    b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8
) -> GradientTransformation:
    """Divide a running mean by the root of a running mean of squares, both corrected for bias."""
    b1, b2, eps = checked("b1", b1, FRACTION), checked("b2", b2, FRACTION), checked("eps", eps)

    def init(params: Tree) -> ScaleByAdamState:
        count = scalar_beside(params, 0, dtypes.INT64)
        return ScaleByAdamState(count, _zero_moments(params), _zero_moments(params))

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, ScaleByAdamState]:
        require_state(state, ScaleByAdamState)
        count = state.count + 1
        mu = _next_moments(lambda mu, g: b1 * mu + (1 - b1) * g, state.mu, updates)
        nu = _mean_squares(b2, state.nu, updates)

        # Both corrections fold into two scalars. In float32, `1 - b2**count` would lose 3 digits.
        steps = tnp.astype(count, dtypes.FLOAT64)
        root = tnp.sqrt(1 - b2**steps)
        gain, floor = weak(root / (1 - b1**steps)), weak(eps * root)
        updates = map_trained(lambda _, m, v: gain * m / (_root(v) + floor), updates, mu, nu)
        return updates, ScaleByAdamState(count, mu, nu)

    return GradientTransformation(init, update)


def _stateless(transform: Callable[[Tree, Tree], Tree]) -> GradientTransformation:
    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        return transform(updates, params), state

    return GradientTransformation(lambda _: (), update)


def add_decayed_weights(weight_decay: Scalar = 0.0, mask: Tree = None) -> GradientTransformation:
    """Add `weight_decay * params` where `mask` is true, or everywhere if there is none.

    `mask` is a tree of bools like the parameters or a prefix of them, or a function that gives one.
    """
    weight_decay = checked("weight_decay", weight_decay)

    def decayed(g: Array, p: Array, is_chosen: Array) -> Array:
        return tnp.where(is_chosen, g + weight_decay * p, g)

    def transform(updates: Tree, params: Tree) -> Tree:
        if params is None:
            raise TypeError(
                "Weight decay needs the parameters, and got none.\n"
                "Call `optimiser.update(gradients, state, params)`."
            )
        return map_trained(decayed, updates, params, _flags(mask, params))

    return _stateless(transform)


def _flags(mask: Tree, params: Tree) -> Tree:
    # A mask in the shape of a model can be called too, but is not a leaf.
    if callable(mask) and tree.structure(mask).kind is None:
        mask = mask(params)
    flags = broadcast_prefix(True if mask is None else mask, params)
    for flag in flags:
        if tnp.ndim(flag) or tnp.result_type(flag) != dtypes.BOOL:
            raise TypeError(f"`mask` must have one bool for each array, got {flag!r:.60}.")
    spread = map(tnp.broadcast_to, flags, map(tnp.shape, tree.leaves(params)))
    return tree.structure(params).unflatten(spread)


def clip(max_delta: Scalar) -> GradientTransformation:
    """Limit each element to `[-max_delta, max_delta]`."""
    limit = checked("max_delta", max_delta, POSITIVE)
    return _stateless(lambda updates, _: map_trained(lambda g: tnp.clip(g, -limit, limit), updates))


def _trained_leaves(params: Tree) -> list[Array]:
    leaves = tree.leaves(params, is_state)
    return [operand(leaf, borrow=True) for leaf in leaves if not is_state(leaf)]


def _wide_norm(leaves: list[Array]) -> Array:
    """Return the norm in float64, where no square of a float32 overflows or vanishes."""
    squares = [tnp.sum(tnp.square(tnp.astype(x, dtypes.FLOAT64))) for x in leaves]
    return tnp.sqrt(sum(squares, 0.0))


def global_norm(updates: Tree) -> Array:
    """Return the Euclidean norm of all the arrays together, but for those in an `nn.State`."""
    leaves = _trained_leaves(updates)
    dtype = dtypes.promote([(dtypes.FLOAT64, True), *((x.dtype, x.weak) for x in leaves)])
    return cast(_wide_norm(leaves), *dtype)


def clip_by_global_norm(max_norm: Scalar) -> GradientTransformation:
    """Shrink all the arrays by one factor, if that is needed to bring their norm to `max_norm`."""
    limit = checked("max_norm", max_norm, POSITIVE)

    def transform(updates: Tree, _: Tree) -> Tree:
        # The factor may be too small for a float32 when its root is not.
        root = weak(1 / tnp.sqrt(tnp.maximum(_wide_norm(_trained_leaves(updates)) / limit, 1)))
        return map_trained(lambda g: g * root * root, updates)

    return _stateless(transform)


# The optimisers. Each `learning_rate` is a number or a schedule.


def _momentum(momentum: Scalar | None, nesterov: bool) -> GradientTransformation:
    if momentum is not None:
        return trace(checked("momentum", momentum, FRACTION), nesterov)
    if nesterov:
        raise ValueError("`nesterov` needs a momentum, and got none.\nAdd `momentum=0.9`.")
    return chain()


def sgd(
    learning_rate: Scalar | Schedule,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    *,
    decay: Scalar = 0.0,
) -> GradientTransformation:
    """Descend the gradient. The rate at step `count` is `learning_rate / (1 + decay * count)`."""
    return chain(_momentum(momentum, nesterov), scale_by_learning_rate(learning_rate, decay=decay))


def rmsprop(
    learning_rate: Scalar | Schedule,
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    *,
    eps_in_sqrt: bool = True,
    momentum: Scalar | None = None,
    nesterov: bool = False,
) -> GradientTransformation:
    """Divide each step by the root of a running mean of squared gradients, of this `decay`."""
    return chain(
        scale_by_rms(decay, eps, eps_in_sqrt=eps_in_sqrt),
        scale_by_learning_rate(learning_rate),
        _momentum(momentum, nesterov),
    )


def adam(
    learning_rate: Scalar | Schedule, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8
) -> GradientTransformation:
    """Return Adam, whose running means of gradients and their squares decay by `b1` and `b2`."""
    return chain(scale_by_adam(b1, b2, eps), scale_by_learning_rate(learning_rate))


def adamw(
    learning_rate: Scalar | Schedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    weight_decay: Scalar = 1e-4,
    mask: Tree = None,
) -> GradientTransformation:
    """Return Adam with a decay of `learning_rate * weight_decay` for each parameter in `mask`."""
    return chain(
        scale_by_adam(b1, b2, eps),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
