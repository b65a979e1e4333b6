"""What is compiled: a step of training, and a batch of inference.

Models cross into compiled code as flat lists of leaves, which the dispatcher reads without Python.
"""

import math
from typing import Any

import numpy as np

from tracer import distributed, lax, optim, random, tree
from tracer import numpy as tnp
from tracer.autodiff.api import grad
from tracer.distributed.collectives import Share
from tracer.jit.api import jit
from tracer.nn.training import on_share
from tracer.optim.rates import with_fixed_rates
from tracer.train.tasks import Task

Leaves = list[Any]


def train_step(
    task: Task,
    size: int,
    share: Share | None,
    carry: Leaves,
    source: tuple[Any, ...],
    start: Any,
    number: Any,
) -> Leaves:
    """Step `number` of a run, on the `size` examples that `order` lists from `start`.

    `carry` holds the leaves of the model and the optimiser's state, and then the epoch's totals.
    With a `share`, other ranks take the rest of the examples.
    """
    x, y, order, key, rates = source
    *leaves, totals = carry
    model, state = task.structure.unflatten(leaves)
    if share:
        start, size = start + share.start, share.size
    rows = lax.dynamic_slice_in_dim(order, start, size, mode="clip")
    x, y = tree.map(lambda array: _gathered(array, rows), (x, y))
    targets = x if y is None else y
    loss, *metrics = task.scorers
    arrays, structure = tree.flatten(model)

    def objective(floats: dict[int, Any]) -> tuple[Any, Any]:
        given = [floats.get(n, array) for n, array in enumerate(arrays)]
        model = structure.unflatten(given)
        if hasattr(model, "train"):
            with on_share(share):
                outputs, model = model.train(x, key=random.fold_in(key, number))
        else:
            outputs = model(x)
        changed = {n: leaf for n, leaf in enumerate(tree.leaves(model)) if leaf is not given[n]}
        value = loss(outputs, targets)
        # The weight comes first, since batch norm's gradient mixes those of the ranks.
        return value * share.weight if share else value, (value, outputs, changed)

    # A `State` may hold a mask or a count, which `grad` does not take.
    floats = {n: array for n, array in enumerate(arrays) if array.dtype.kind == "f"}
    slopes, (value, outputs, changed) = grad(objective, has_aux=True)(floats)
    scores = _stacked([value, *[metric(outputs, targets) for metric in metrics]])
    sums = size * scores
    if share:
        slopes, changed, sums = _of_all_ranks(share, slopes, changed, sums)
    model = structure.unflatten([changed.get(n, array) for n, array in enumerate(arrays)])
    gradients = [slopes[n] if n in slopes else tnp.zeros_like(a) for n, a in enumerate(arrays)]
    update = with_fixed_rates(task.update, rates)
    updates, state = update(structure.unflatten(gradients), state, model)
    model = optim.apply_updates(model, updates)
    return [*tree.leaves((model, state)), totals + sums]


def _of_all_ranks(share: Share, slopes: Any, states: dict[int, Any], sums: Any) -> tuple[Any, ...]:
    """The batch's gradients, new states and sums of scores. A state of integers is rank 0's."""
    means = {n: x * share.weight for n, x in states.items() if x.dtype.kind == "f"}
    sums = sums if share.weight else tnp.zeros_like(sums)
    slopes, means, sums = distributed.all_sum((slopes, means, sums))
    counts = {n: x for n, x in states.items() if n not in means}
    return slopes, means | (counts and distributed.broadcast(counts)), sums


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
