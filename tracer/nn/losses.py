"""Losses. Each gives the mean, or with `reduction=` the "sum", or "none" for every term.

Targets take the dtype of the predictions, and must have their shape exactly.
"""

from tracer import numpy as tnp
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.nn.activations import softplus
from tracer.nn.basic import checked_ids
from tracer.numpy.arguments import require
from tracer.numpy.normalisers import log_softmax
from tracer.numpy.promotion import ArrayLike, as_float, cast, operand

__all__ = [
    "binary_cross_entropy",
    "cross_entropy",
    "huber_loss",
    "mean_absolute_error",
    "mean_squared_error",
]


def _reduced(name: str, terms: Array, reduction: str) -> Array:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'{name} takes the reduction "mean", "sum" or "none", got {reduction!r}.')
    return terms if reduction == "none" else (tnp.mean if reduction == "mean" else tnp.sum)(terms)


def _paired(name: str, predictions: ArrayLike, targets: ArrayLike) -> tuple[Array, Array]:
    y, wanted = as_float(predictions), operand(targets, borrow=True)
    if y.shape != wanted.shape:
        raise ShapeError(
            f"{name} needs targets of the predictions' shape, got {wanted.type} for {y.type}.\n"
            "Reshape one of them, as `targets[:, None]` or `predictions[:, 0]` does."
        )
    return y, cast(wanted, y.dtype, y.weak)


def _weighted(weights: Array, x: Array) -> Array:
    """Return `weights * x`, where no weight on an infinity gives 0."""
    return weights * tnp.where((weights == 0) & tnp.isinf(x), 0, x)


def cross_entropy(logits: ArrayLike, labels: ArrayLike, *, reduction: str = "mean") -> Array:
    """Return `-log(softmax(logits))` at each label. Classes lie along the last axis.

    `labels` are integers, without that axis, or else probabilities of the shape of `logits`. An
    integer that is no class raises IndexError.
    """
    scores, given = as_float(logits), operand(labels, borrow=True)
    if not scores.ndim or scores.shape[-1] < 2:
        raise ShapeError(
            f"cross_entropy needs logits for two classes or more, got {scores.type}.\n"
            "For one logit an example, use `binary_cross_entropy`."
        )
    classes = scores.shape[-1]
    if given.shape == scores.shape:
        terms = _weighted(cast(given, scores.dtype, scores.weak), log_softmax(scores))
    elif given.shape == scores.shape[:-1]:
        chosen = checked_ids("cross_entropy", "labels", given, classes)
        terms = tnp.where(chosen[..., None] == tnp.arange(classes), log_softmax(scores), 0)
    else:
        raise ShapeError(
            f"cross_entropy needs labels of shape {scores.shape[:-1]}, or probabilities of shape "
            f"{scores.shape}, for the logits {scores.type}, got {given.type}.\n"
            "Give each example one label, and the model's last layer an output for each class."
        )
    return _reduced("cross_entropy", 0 - tnp.sum(terms, -1), reduction)


def binary_cross_entropy(logits: ArrayLike, labels: ArrayLike, *, reduction: str = "mean") -> Array:
    """Return the cross-entropy of `sigmoid(logits)`. Labels outside [0, 1] raise ValueError."""
    x, wanted = _paired("binary_cross_entropy", logits, labels)
    require(
        ~((wanted < 0) | (wanted > 1)),
        "binary_cross_entropy needs labels from 0 to 1, got one outside.\n"
        "For labels of -1 and 1, pass `labels > 0`. For more classes, use `cross_entropy`.",
    )
    # Both terms are positive, so nothing cancels however sure the model is.
    is_positive = x > 0
    slope = tnp.where(is_positive, 1 - wanted, -wanted)
    terms = softplus(tnp.where(is_positive, -x, x)) + _weighted(slope, x)
    return _reduced("binary_cross_entropy", terms, reduction)


def mean_squared_error(
    predictions: ArrayLike, targets: ArrayLike, *, reduction: str = "mean"
) -> Array:
    """Return `(predictions - targets) ** 2`."""
    y, wanted = _paired("mean_squared_error", predictions, targets)
    return _reduced("mean_squared_error", tnp.square(y - wanted), reduction)


def mean_absolute_error(
    predictions: ArrayLike, targets: ArrayLike, *, reduction: str = "mean"
) -> Array:
    """Return `abs(predictions - targets)`."""
    y, wanted = _paired("mean_absolute_error", predictions, targets)
    return _reduced("mean_absolute_error", tnp.abs(y - wanted), reduction)


def huber_loss(
    predictions: ArrayLike, targets: ArrayLike, delta: float = 1.0, *, reduction: str = "mean"
) -> Array:
    """Return half the squared error up to an error of `delta`, and from there a straight line."""
    if not delta > 0:
        raise ValueError(f"huber_loss needs a positive `delta`, got {delta}.")
    y, wanted = _paired("huber_loss", predictions, targets)
    error = y - wanted
    slope = tnp.where(abs(error) <= delta, error, tnp.sign(error) * float(delta))
    return _reduced("huber_loss", slope * (error - slope / 2), reduction)
