"""What is compiled: a step of training, and a batch of inference.

Models cross into compiled code as flat lists of leaves, which the dispatcher reads without Python.
"""

import math
from typing import Any

import numpy as np

from tracer import lax, optim, random, tree
from tracer import numpy as tnp
from tracer.control.jit import jit
from tracer.train.tasks import Task
from tracer.transforms.derivatives import value_and_grad

Leaves = list[Any]


def train_step(
    task: Task, size: int, carry: Leaves, source: tuple[Any, ...], start: Any, number: Any
) -> Leaves:
    """Step `number` of a run, on the `size` examples that `order` lists from `start`.

    `carry` holds the leaves of the model and the optimiser's state, and then the epoch's totals.
    """
    x, y, order, key = source
    *leaves, totals = carry
    model, state = task.structure.unflatten(leaves)
    rows = lax.dynamic_slice_in_dim(order, start, size, mode="clip")
    x, y = tree.map(lambda array: _gathered(array, rows), (x, y))
    targets = x if y is None else y
    loss, *metrics = task.scorers
    arrays, structure = tree.flatten(model)

    def objective(floats: dict[int, Any]) -> tuple[Any, Any]:
        model = structure.unflatten([floats.get(n, array) for n, array in enumerate(arrays)])
        if hasattr(model, "train"):
            outputs, model = model.train(x, key=random.fold_in(key, number))
        else:
            outputs = model(x)
        return loss(outputs, targets), (outputs, model)

    # A `State` may hold a mask or a count, which `grad` does not take.
    floats = {n: array for n, array in enumerate(arrays) if array.dtype.kind == "f"}
    (value, (outputs, model)), slopes = value_and_grad(objective, has_aux=True)(floats)
    gradients = [slopes[n] if n in slopes else tnp.zeros_like(a) for n, a in enumerate(arrays)]
    updates, state = task.update(structure.unflatten(gradients), state, model)
    model = optim.apply_updates(model, updates)
    scores = _stacked([value, *[metric(outputs, targets) for metric in metrics]])
    return [*tree.leaves((model, state)), totals + size * scores]


def _gathered(array: Any, rows: Any) -> Any:
    """Each example is copied as one run, which is quicker than by its short last axis."""
    count, *shape = array.shape
    flat = tnp.take(array.reshape(count, math.prod(shape)), rows, axis=0, mode="clip")
    return tnp.reshape(flat, (len(rows), *shape))


def forward(task: Task, leaves: Leaves, x: Any) -> Any:
    return task.structure.unflatten(leaves)(x)


def score(task: Task, leaves: Leaves, x: Any, y: Any) -> Any:
    outputs = forward(task, leaves, x)
    return _stacked([scorer(outputs, x if y is None else y) for scorer in task.scorers])


def _stacked(scores: list[Any]) -> Any:
    return tnp.stack([tnp.asarray(value, np.float64) for value in scores])


@jit
def stayed_finite(before: Leaves, after: Leaves) -> Any:
    """For each leaf, whether nothing has become NaN or infinite. A mask may have been already."""
    pairs = zip(before, after, strict=True)
    return tnp.stack([tnp.all(tnp.isfinite(new) | (new == old)) for old, new in pairs])
