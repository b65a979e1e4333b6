"""Scores that judge a model without training it."""

from typing import Any

from tracer import numpy as tnp
from tracer.core.errors import ShapeError
from tracer.core.graph import Shape
from tracer.numpy.sorting import require

# Smoothed labels that were rounded to two or three places still count as probabilities.
_SUM_TOLERANCE = 0.02


def accuracy(logits: Any, labels: Any) -> Any:
    """The fraction of examples whose class has the highest logit.

    `labels` are integers, or rows of probabilities such as one-hot ones. With one logit for each
    example there are two classes, and a positive logit stands for the label 1.
    """
    logits, labels = tnp.asarray(logits), tnp.asarray(labels)
    shapes = [logits.shape[:-1], logits.shape] if logits.ndim > 1 else [(logits.size,)]
    if not logits.ndim or labels.shape not in shapes:
        raise ShapeError(
            f"accuracy needs a batch of logits, and labels of the shape "
            f"{' or '.join(map(str, shapes))} for these {logits.type}, got {labels.shape}."
        )
    require_one_class(logits.shape, labels)
    if not _is_binary(logits.shape):
        classes = tnp.argmax(labels, axis=-1) if labels.shape == logits.shape else labels
        return tnp.mean(tnp.argmax(logits, axis=-1) == classes)
    if logits.dtype.kind in "iu":
        require(
            logits <= 1,
            "accuracy needs logits, got one integer for each example, and one of them is above 1."
            "\nIf they are predicted classes, write `(predictions == labels).mean()`.",
        )
    return tnp.mean((logits.reshape(labels.shape) > 0) == (labels > 0.5))


def require_one_class(logits: Shape, labels: Any) -> None:
    """Raise unless the labels give each example one class, for logits of this shape."""
    if _is_binary(logits):
        require(
            ~tnp.greater(labels, 1),
            "accuracy takes one logit for each example to mean two classes, but got a label above "
            "1.\nGive it a logit for each class, or for predicted classes, write "
            "`(predictions == labels).mean()`.",
        )
    elif labels.ndim == len(logits):
        require(
            ~(tnp.abs(tnp.sum(labels, -1) - 1.0) > _SUM_TOLERANCE),
            "accuracy needs labels of the logits' shape to give each example one class, but got a "
            "row that does not sum to 1.\nFor several labels an example, write "
            "`((logits > 0) == (labels > 0.5)).mean()`, and for predicted classes, "
            "`(predictions == labels).mean()`.",
        )


def _is_binary(logits: Shape) -> bool:
    return len(logits) == 1 or logits[-1] == 1
