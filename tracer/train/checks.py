"""Mistakes that are named before any example is run."""

import itertools
import math
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tracer import nn, tree
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.nn.layer import require_unshared
from tracer.train import steps
from tracer.train.broadcasting import crossed_operands
from tracer.train.data import Examples, named_leaves, noting
from tracer.train.metrics import accuracy, require_one_class
from tracer.train.tasks import Function, Task, compiled
from tracer.transforms.arguments import name_of
from tracer.transforms.inspection import ShapeDtypeStruct, eval_shape

Metrics = Sequence[Function] | Mapping[str, Function]
File = str | os.PathLike[str]
RATE_FACTORS = 1.2, 0.5


def require_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"`{name}` must be an integer, got {value!r:.60}.")
    if int(value) < least:
        raise ValueError(f"`{name}` must be at least {least}, got {value}.")


def require_function(name: str, value: Any, form: str) -> None:
    if not callable(value):
        raise TypeError(f"`{name}` must be called as `{form}`, got {value!r:.60}.")


def require_optimizer(optimizer: Any) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"`optimizer` must have `init` and `update`, got {optimizer!r:.60}.\n"
            "Pass one such as `optim.adam(0.001)`."
        )


def require_weights(model: Any) -> None:
    """Raise unless the model has arrays to train, and no layer of it is in two places."""
    if not tree.leaves(model):
        raise ValueError("The model must have an array to train, and has none.")
    if not isinstance(model, nn.Layer):  # A layer was checked when it was built.
        parts = named_leaves("model", model, lambda node: isinstance(node, nn.Layer))
        require_unshared("The model", {path: x for path, x in parts if isinstance(x, nn.Layer)})


def rate_factors(adapt_rate: Any, has_rate: bool) -> tuple[float, float] | None:
    """What multiplies the rate after the loss has fallen, and after it has not."""
    match adapt_rate:
        case False | None:
            return None
        case _ if not has_rate:
            raise ValueError("`adapt_rate` needs an optimiser whose state has one learning rate.")
        case True:
            return RATE_FACTORS
        case (int() | float() as up, int() | float() as down) if 0 < down <= up < math.inf:
            return up, down
    raise ValueError(
        f"`adapt_rate` must be a bool, or two positive factors such as {RATE_FACTORS} with the "
        f"larger first, got {adapt_rate!r:.60}."
    )


def paths(**files: File | None) -> list[Path | None]:
    """The files' paths, if each can be written and none would overwrite another."""
    found = {name: _path(name, file) for name, file in files.items() if file is not None}
    for (name, path), (other, twin) in itertools.combinations(found.items(), 2):
        if path == twin:
            raise ValueError(f"`{name}` and `{other}` need a file each, but both are {path}.")
    return [found.get(name) for name in files]


def _path(name: str, file: File) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise TypeError(f"`{name}` must be the path of a file, got {file!r:.60}.")
    path = Path(file).expanduser().resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"`{name}` is in the folder {path.parent}, which does not exist.")
    if path.is_dir():
        raise IsADirectoryError(f"`{name}` must be the path of a file, but {path} is a folder.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"`{name}` is {path}, which may not be written.")
    return path


def named_scorers(loss: Function, metrics: Metrics) -> dict[str, Function]:
    """The loss and then the metrics, each under the name of its column."""
    require_function("loss", loss, "loss(outputs, targets)")
    if isinstance(metrics, Mapping):
        pairs = [(str(name), metric) for name, metric in metrics.items()]
    elif isinstance(metrics, list | tuple):
        pairs = [(name_of(metric), metric) for metric in metrics]
    else:
        raise TypeError(f"`metrics` must be a list or dict of functions, got {metrics!r:.60}.")
    scorers = {"loss": loss}
    for name, metric in pairs:
        require_function("metrics[...]", metric, "metric(outputs, targets)")
        if name in (*scorers, "epoch", "rate") or name.startswith("validation_"):
            raise ValueError(
                f"Each metric needs a name of its own, but {name!r} is taken.\n"
                'Name them with a dict, as in `metrics={"error": function}`.'
            )
        scorers[name] = metric
    return scorers


def _batch_of(arrays: Any, size: int) -> Any:
    return tree.map(lambda x: ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), arrays)


def _describe(name: str, arrays: Any) -> str:
    parts = [f"`{path}` is {x.dtype}{list(x.shape)}" for path, x in named_leaves(name, arrays)]
    return ", ".join(parts)


def output_shapes(model: Any, data: Examples, size: int) -> Any:
    """The shapes of what `model` gives for a batch, if it can take one."""
    require_function("model", model, "model(x)")
    for name, leaf in named_leaves("model", model):
        if not isinstance(leaf, Array | np.ndarray | np.generic | numbers.Real):
            raise TypeError(
                f"The model must be a pytree of arrays, but `{name}` is {leaf!r:.60}.\n"
                "Derive its class from `nn.Layer`, or wrap a function in `nn.Sequential`."
            )
    leaves, structure = tree.flatten(model)
    inputs = _describe(f"{data.prefix}x", data.x)
    with noting(f"The model cannot take batches of these examples: {inputs}."):
        forward = compiled(steps.forward, Task(structure))
        return eval_shape(forward, leaves, _batch_of(data.x, size))


def require_scorable(
    model: Any, scorers: dict[str, Function], data: Examples, size: int, check_labels: bool
) -> None:
    """That the model takes the inputs, and each scorer its outputs and the targets."""
    outputs, targets = output_shapes(model, data, size), _batch_of(data.targets, size)
    name = data.prefix + ("x" if data.y is None else "y")
    given = f"{_describe('outputs', outputs)} for a batch, and {_describe(name, data.targets)}"
    if data.y is None:
        given += ". With no `y`, the inputs are the targets"
    for title, scorer in scorers.items():
        with noting(f"`{title}` cannot compare the model's outputs with the targets: {given}."):
            value = eval_shape(scorer, outputs, targets)
        if getattr(value, "shape", None) != ():
            raise ShapeError(
                f"`{title}` must give one number for a batch, but {_describe(title, value)}.\n"
                "Take the mean over the batch."
            )
        if crossed := crossed_operands(scorer, outputs, targets, size):
            raise ShapeError(
                f"`{title}` broadcasts {crossed[0]} against {crossed[1]}, which pairs each example "
                f"with every other in its batch: {given}.\nGive the two one shape, as "
                "`targets[:, None]` or `outputs[..., 0]` does. If all pairs are meant, add the "
                "axes yourself, as in `a[:, None] - b[None]`."
            )
    if check_labels:
        for path, labels, most, subject in _bounds(scorers["loss"], outputs, data.targets, name):
            _require_range(path, np.asarray(labels), most, subject, data.first_row)
    if any(scorer is accuracy for scorer in scorers.values()) and hasattr(outputs, "shape"):
        # Within a step, only the rank that has the example would raise.
        require_one_class(outputs.shape, data.targets)


def _bounds(loss: Function, outputs: Any, targets: Any, name: str) -> Iterator[tuple[Any, ...]]:
    """Integers are taken for class labels where the outputs have one more axis than they."""
    if getattr(loss, "func", loss) is nn.binary_cross_entropy:
        yield name, targets, 1, "`binary_cross_entropy` needs targets"
    elif tree.structure(outputs).pairs_with(tree.structure(targets)):
        pairs = zip(tree.leaves(outputs), named_leaves(name, targets), strict=True)
        for logits, (path, labels) in pairs:
            classes = logits.shape[-1] if logits.ndim == labels.ndim + 1 else 0
            if labels.dtype.kind in "iu" and classes > 1:
                yield path, labels, classes - 1, f"A model with {classes} outputs needs labels"


def _require_range(name: str, labels: Any, most: int, subject: str, first_row: int) -> None:
    if not labels.size or (labels.min() >= 0 and labels.max() <= most):
        return
    row, *rest = np.argwhere(~((labels >= 0) & (labels <= most)))[0].tolist()
    raise ValueError(
        f"{subject} from 0 to {most}, but `{name}{[first_row + row, *rest]}` is "
        f"{labels[row, *rest]}.\nMend the labels or the model's last layer. If your loss allows "
        "for such values, pass `check_labels=False`."
    )
