"""Scoring a model: `evaluate`, `predict`, `accuracy`, and the checks of losses and metrics."""

import itertools
import numbers
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tracer import distributed, nn, tree
from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.core.graph import Graph, Shape, Type, Var
from tracer.core.primitive import Kind
from tracer.distributed.world import from_each
from tracer.jit.placement import device_get
from tracer.numpy.arguments import require
from tracer.train import steps
from tracer.train.data import Examples, examples, named_leaves, noting, require_function
from tracer.train.steps import Function, Task, jit_for, shapes_of
from tracer.transforms.arguments import Arguments, name_of
from tracer.transforms.inspection import ShapeDtypeStruct, described_inputs, eval_shape
from tracer.transforms.staging import stage

# It divides the sizes of most data sets, so that one compiled batch serves them all.
BATCH_SIZE = 500
# Smoothed labels that were rounded to two or three places still count as probabilities.
_SUM_TOLERANCE = 0.02
# A loss is unlikely to have a size of its own that is one of these primes.
_TELLING_SIZES = 101, 211, 307

Scorers = Collection[Function]
Metrics = Sequence[Function] | Mapping[str, Function]
Sources = frozenset[Var]
"""A value's sources are the arguments of the loss that it depends on."""


def evaluate(
    model: Any,
    loss: Function,
    x: Any,
    y: Any = None,
    *,
    metrics: Metrics = (),
    batch_size: int = BATCH_SIZE,
    check_labels: bool = True,
) -> dict[str, float]:
    """Return the means over all examples of the loss and each metric, by name, in inference mode.

    At most `batch_size` examples run at once. The other arguments are as for `fit`.
    """
    scorers, data = named_scorers(loss, metrics), examples(x, y)
    size = data.window_size(batch_size)
    require_scorable(model, scorers, data, size, check_labels)
    return dict(zip(scorers, mean_scores(model, scorers.values(), data, size), strict=True))


def mean_scores(
    model: Any, scorers: Scorers, data: Examples, size: int, *, all_ranks: bool = False
) -> list[float]:
    """Return each scorer's mean over batches of `size`, which `all_ranks` may share among them."""
    windows = data.windows(size)
    own = windows[distributed.rank() :: distributed.size()] if all_ranks else windows
    # A GPU is waited for only once all the batches are queued.
    scores = device_get(dict(zip(own, _inferred(model, data, own, scorers), strict=True)))
    if all_ranks:
        scores = ChainMap(*from_each("`fit`'s validation", scores))
    with np.errstate(invalid="ignore", over="ignore"):
        return np.average([scores[x] for x in windows], 0, [size for _, size in windows]).tolist()


def predict(model: Any, x: Any, *, batch_size: int = BATCH_SIZE) -> Any:
    """Return `model(x)` as NumPy arrays, computed for at most `batch_size` examples at once."""
    data = examples(x, None)
    size = data.window_size(batch_size)
    outputs = tree.leaves(_output_shapes(model, data, size))
    if any(output.shape[:1] != (size,) for output in outputs):
        raise ShapeError(
            "`predict` joins batches along their first axis, so each of the model's outputs needs "
            f"one row for each example, got {[output.shape for output in outputs]} for {size}.\n"
            "`x[None]` makes a batch of one example, and `np.stack` joins a list of rows. "
            "For other outputs, call `model(x)`."
        )
    batches = map(device_get, _inferred(model, data, data.windows(size), ()))
    return tree.map(lambda *parts: np.concatenate(parts), *batches)


def _inferred(model: Any, data: Examples, windows: list[Any], scorers: Scorers) -> Iterator[Any]:
    """Yield the scores of each window, or with no scorers, the model's outputs."""
    leaves, structure = tree.flatten(model)
    for size, group in itertools.groupby(windows, lambda window: window[1]):
        shapes = shapes_of(leaves, data.batch_shapes(size))
        infer = jit_for(steps.infer, Task(structure, shapes, tuple(scorers)))
        yield from (infer(leaves, *data.window(*window)) for window in group)


def accuracy(logits: Any, labels: Any) -> Any:
    """Return the fraction of examples whose class has the highest logit.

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
    _require_one_class(logits.shape, labels)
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


def _require_one_class(logits: Shape, labels: Any) -> None:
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


def named_scorers(loss: Function, metrics: Metrics) -> dict[str, Function]:
    """Return the loss and then the metrics, each under the name of its column."""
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


def _describe(name: str, arrays: Any) -> str:
    return ", ".join(f"`{at}` is {x.dtype}{list(x.shape)}" for at, x in named_leaves(name, arrays))


def _output_shapes(model: Any, data: Examples, size: int) -> Any:
    """Return the shapes of what `model` gives for a batch, if it can take one."""
    require_function("model", model, "model(x)")
    leaves, structure = tree.flatten(model)
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, Array | np.ndarray | np.generic | numbers.Real):
            name, _ = named_leaves("model", model)[index]
            raise TypeError(
                f"The model must be a pytree of arrays, but `{name}` is {leaf!r:.60}.\n"
                "Derive its class from `nn.Layer`, or wrap a function in `nn.Sequential`."
            )
    x, _ = data.batch_shapes(size)
    inputs = _describe(f"{data.prefix}x", data.x)
    with noting(f"The model cannot take batches of these examples: {inputs}."):
        infer = jit_for(steps.infer, Task(structure, shapes_of(leaves, x)))
        return eval_shape(infer, leaves, x, None)


def require_scorable(
    model: Any, scorers: dict[str, Function], data: Examples, size: int, check_labels: bool
) -> None:
    """Raise unless the model takes the inputs, and each scorer its outputs and the targets."""
    outputs, (x, y) = _output_shapes(model, data, size), data.batch_shapes(size)
    targets = x if y is None else y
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
        if crossed := _crossed_operands(scorer, outputs, targets, size):
            raise ShapeError(
                f"`{title}` broadcasts {crossed[0]} against {crossed[1]}, which pairs each example "
                f"with every other in its batch: {given}.\nGive the two one shape, as "
                "`targets[:, None]` or `outputs[..., 0]` does. If all pairs are meant, add the "
                "axes yourself, as in `a[:, None] - b[None]`."
            )
    if check_labels:
        for path, labels, most, subject in _label_bounds(
            scorers["loss"], outputs, data.targets, name
        ):
            _require_range(path, np.asarray(labels), most, subject, data.first_row)
    if any(scorer is accuracy for scorer in scorers.values()) and hasattr(outputs, "shape"):
        # Within a step, only the rank that has the example would raise.
        _require_one_class(outputs.shape, data.targets)


def _label_bounds(
    loss: Function, outputs: Any, targets: Any, name: str
) -> Iterator[tuple[Any, ...]]:
    """Yield each array of labels with its name, its greatest value, and words for an error.

    Integers are taken for class labels where the outputs have one more axis than they.
    """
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


def _crossed_operands(scorer: Function, outputs: Any, targets: Any, size: int) -> list[Type]:
    """Return two operands whose batch axes `scorer` broadcasts against each other, if any.

        mean((outputs - targets) ** 2)      with outputs f32[n,1] and targets f32[n]

    The difference is an f32[n,n], so every output is drawn towards the mean of the targets. NumPy's
    rules allow this, and only `fit` and `evaluate` know that both first axes count the examples.
    """
    found = next(_crossings(_traced(scorer, (outputs, targets)), size), None) if size > 1 else None
    if found is None:
        return []
    # Another axis may be as long as the batch, so a batch of another size has the last word.
    sizes = {n for leaf in tree.leaves((outputs, targets)) for n in leaf.shape}
    other = next((n for n in _TELLING_SIZES if n not in sizes), size)

    def resized(x: ShapeDtypeStruct) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((other, *x.shape[1:]), x.dtype) if x.shape[:1] == (size,) else x

    try:
        graph = _traced(scorer, tree.map(resized, (outputs, targets)))
    except Exception:  # Its shapes agree only for this size of batch, which confirms the finding.
        return found
    is_confirmed = any(other not in wide.shape[1:] for wide, _ in _crossings(graph, other))
    return found if is_confirmed else []


def _traced(scorer: Function, shapes: tuple[Any, Any]) -> Graph:
    arguments = Arguments("eval_shape", scorer, shapes, {})
    return stage(arguments, described_inputs(arguments)).graph


def _crossings(
    graph: Graph, size: int, given: Sequence[Sources] | None = None
) -> Iterator[list[Type]]:
    """Yield each pair of operands of which broadcasting moves only the second's batch axis."""
    if given is None:
        given = [frozenset([var]) for var in graph.inputs]
    # A subgraph's inputs are the last operands of its node, after a `cond`'s index.
    sources = dict(zip(reversed(graph.inputs), reversed(given), strict=False))

    def origin(var: Var) -> tuple[Var, bool]:
        """Return a value as it was before broadcasting, and whether its first axis has moved."""
        node = graph.producers.get(var)
        if node is None or node.primitive is not prim.broadcast_p:
            return var, False
        return node.inputs[0], node.params["axes"][:1] != (0,)

    def is_batch(var: Var) -> bool:
        return var.type.shape[:1] == (size,) and bool(sources.get(var))

    for node in graph.nodes:
        read = [sources.get(var, frozenset()) for var in node.inputs]
        sources |= dict.fromkeys(node.outputs, frozenset().union(*read))
        for subgraph in node.subgraphs:
            yield from _crossings(subgraph, size, read)
        if node.primitive.kind is not Kind.ELEMENTWISE:
            continue
        batches = [origin(var) for var in node.inputs if is_batch(origin(var)[0])]
        for (wide, wide_moved), (narrow, narrow_moved) in itertools.permutations(batches, 2):
            # A loss means to compare all pairs if it adds an axis itself, as `x[:, None]` does,
            # or if both operands come from the same arguments.
            is_meant = sources[wide] == sources[narrow] or all(
                wide.type.ndim > source.type.ndim for source in sources[wide]
            )
            if narrow_moved and not wide_moved and not is_meant:
                yield [wide.type, narrow.type]
