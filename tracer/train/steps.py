"""What is compiled: a step of training and a batch of inference, shared between similar calls.

Models cross into compiled code as flat lists of leaves, which the dispatcher reads without Python.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from tracer import distributed, lax, nn, optim, random, tree
from tracer import numpy as tnp
from tracer.autodiff.api import grad
from tracer.core.graph import Shape
from tracer.core.tree import static_key
from tracer.distributed.collectives import Share
from tracer.jit.api import compiled, jit
from tracer.nn.training import on_share
from tracer.optim.rates import with_fixed_rates

Function = Callable[..., Any]
MOST_FUNCTIONS_KEPT = 256
Leaves = list[Any]


class Task(NamedTuple):
    """A task is all that compiled code depends on besides the values of arrays."""

    structure: tree.TreeDef
    """This is the structure of the model, or in training of it and the optimiser's state."""
    shapes: tuple[Shape, ...]
    """Each set of shapes gets a `jit` of its own: meeting many is no cause for a warning."""
    scorers: tuple[Function, ...] = ()
    """The loss comes first, and then the metrics."""
    update: Any = None
    """This is the optimiser's `update` without its fixed rates, which the step is given."""


def shapes_of(leaves: Leaves, data: Any) -> tuple[Shape, ...]:
    return tuple([getattr(x, "shape", ()) for x in leaves + tree.leaves(data)])


def jit_for(function: Function, task: Task, *fixed: Any, donate: bool = False) -> Function:
    """Return `function(task, *fixed, ...)`, jitted. Its first other argument may be donated."""
    likeness = task.shapes, _likeness((task.structure, task.scorers, task.update))
    return _jitted(function, _Alike(likeness, task), fixed, donate)


@dataclass(frozen=True)
class _Alike:
    likeness: Hashable
    task: Task = field(compare=False)


@functools.lru_cache(MOST_FUNCTIONS_KEPT)
def _jitted(function: Function, alike: _Alike, fixed: tuple[Any, ...], donate: bool) -> Function:
    bound = functools.partial(function, alike.task, *fixed)
    vars(bound)["__name__"] = function.__name__
    return jit(bound, donate_argnums=0 if donate else None)


def _parts(value: Any) -> Iterable[Any] | None:
    """Return what decides how `value` behaves, so that two calls of `optim.sgd` compare equal.

    A closure of the user's is like itself alone, since its variables may be rebound.
    """
    match value:
        case tuple() | list():
            return value
        case dict():
            return value.items()
        case tree.TreeDef(kind=kind, aux=aux, children=children):
            is_layer = kind is not None and issubclass(kind, nn.Layer)
            return kind, (aux.names, aux.static) if is_layer else aux, children
        case functools.partial():
            return value.func, value.args, value.keywords
        case FunctionType() if not value.__closure__ or _is_ours(value.__globals__.get("__name__")):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            defaults = value.__defaults__, value.__kwdefaults__
            return value.__code__, id(value.__globals__), defaults, cells
        case _ if callable(value) and _is_ours(type(value).__module__):
            return vars(value).values()
    return None


def _is_ours(module: str | None) -> bool:
    return (module or "").startswith("tracer.optim.")


def _likeness(value: Any) -> Hashable:
    if (parts := _parts(value)) is not None:
        return type(value), *map(_likeness, parts)
    try:
        hash(key := static_key(value))
    except TypeError:
        return id(value)  # The kept task holds it, so the id stays its own.
    return key


def train_step(
    task: Task,
    size: int,
    share: Share | None,
    carry: Leaves,
    source: tuple[Any, ...],
    start: Any,
    number: Any,
) -> Leaves:
    """Take step `number` of a run, on the `size` examples that `order` lists from `start`.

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
    """All-reduce the gradients, new states and sums of scores. A state of integers is rank 0's."""
    means = {n: x * share.weight for n, x in states.items() if x.dtype.kind == "f"}
    sums = sums if share.weight else tnp.zeros_like(sums)
    slopes, means, sums = distributed.all_sum((slopes, means, sums))
    counts = {n: x for n, x in states.items() if n not in means}
    return slopes, means | (counts and distributed.broadcast(counts)), sums


def _gathered(array: Any, rows: Any) -> Any:
    """Gather `rows`, each as one flat run, which is quicker than by a short last axis."""
    count, *shape = array.shape
    flat = tnp.take(array.reshape(count, math.prod(shape)), rows, axis=0, mode="clip")
    return tnp.reshape(flat, (len(rows), *shape))


def infer(task: Task, leaves: Leaves, x: Any, y: Any) -> Any:
    """Return the scores of a batch, or if the task has no scorers, the model's outputs."""
    outputs = task.structure.unflatten(leaves)(x)
    scores = [scorer(outputs, x if y is None else y) for scorer in task.scorers]
    return _stacked(scores) if scores else outputs


def _stacked(scores: list[Any]) -> Any:
    return tnp.stack([tnp.asarray(value, np.float64) for value in scores])


@compiled
def stayed_finite(before: Leaves, after: Leaves) -> Any:
    """Return whether each leaf has no new NaN or infinity. A mask may have had one already."""
    pairs = zip(before, after, strict=True)
    return tnp.stack([tnp.all(tnp.isfinite(new) | (new == old)) for old, new in pairs])
