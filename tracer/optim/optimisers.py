"""The usual optimisers, with Optax's defaults. A `learning_rate` is a number or a schedule."""

from tracer.optim.arguments import FRACTION, Scalar, checked
from tracer.optim.base import GradientTransformation, Tree, chain
from tracer.optim.rates import scale_by_learning_rate
from tracer.optim.schedules import Schedule
from tracer.optim.transformations import add_decayed_weights, scale_by_adam, scale_by_rms, trace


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
    """Gradient descent. After `count` steps the rate is `learning_rate / (1 + decay * count)`."""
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
    """Steps divided by the root of a running mean of squared gradients, which has this `decay`."""
    return chain(
        scale_by_rms(decay, eps, eps_in_sqrt=eps_in_sqrt),
        scale_by_learning_rate(learning_rate),
        _momentum(momentum, nesterov),
    )


def adam(
    learning_rate: Scalar | Schedule, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8
) -> GradientTransformation:
    """Adam. `b1` and `b2` are the decays of the running means of gradients and their squares."""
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
    """Adam, whose steps also take `learning_rate * weight_decay` of each parameter in `mask`."""
    return chain(
        scale_by_adam(b1, b2, eps),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
