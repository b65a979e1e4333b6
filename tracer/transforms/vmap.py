"""Batching (vectorisation): make a graph for one example take a new first axis of many, for `vmap`.

    f(w: [3, 4], x: [4]):       batched(w: [3, 4], x: [n, 4]):
        y: [3] = dot(w, x)          y: [n, 3] = dot(x, w)

Each primitive has its own `batch` rule. A value that needs no batched input keeps its shape.
"""

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

from tracer import primitives as prim
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.context import NamedAxis, context, entry_point, overriding
from tracer.core.dtypes import INT32
from tracer.core.errors import ShapeError
from tracer.core.graph import Flags, Graph, Node, Type
from tracer.core.tracing import Trace, apply_node, build_graph, current_trace, replay
from tracer.eager.execution import run
from tracer.transforms.arguments import (
    Arguments,
    Function,
    Transformed,
    keeping_jit,
    require_callable,
    snapshot,
)
from tracer.transforms.rewriting import flattened
from tracer.transforms.staging import Input, Staged, stage

Batched = tuple[Array, bool]
"""This pairs a value with whether its first axis is the batch axis."""


def _batch_node(node: Node, values: list[Batched]) -> Sequence[Batched]:
    operands = [x for x, _ in values]
    batched = [has_axis for _, has_axis in values]
    if not any(batched):
        return [(result, False) for result in apply_node(node, operands)]
    assert node.primitive.batch is not None
    result = node.primitive.batch(operands, batched, **node.params)
    if node.primitive.multiple_results:
        return list(zip(*result, strict=True))
    return [(result, result.ndim > node.output.type.ndim)]


def batch_graph(graph: Graph, size: int, batched: Flags) -> tuple[Graph, Flags]:
    """Return the graph whose `batched` inputs have a new first axis, and which outputs have it."""

    def build() -> tuple[Graph, Flags]:
        with Trace("vmap") as trace:
            inputs = [
                (trace.new_input(stacked_type(x.type, size) if flag else x.type, x.name), flag)
                for x, flag in zip(graph.inputs, batched, strict=True)
            ]
            results = replay(graph, inputs, _batch_node)
            return trace.finish([x for x, _ in results]), tuple(flag for _, flag in results)

    return graph.derive(("batch", size, batched, context.batched_axis), build)


def vmap(
    fun: Function,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable = None,
    axis_size: int | None = None,
) -> Function:
    """Return `fun` mapped over an axis of its arguments, as a loop and a `stack` would map it.

    `in_axes` gives that axis for the positional arguments, and `out_axes` its place in the results:
    an integer, None for no such axis, or a tree of them that is a prefix of the values. Keyword
    arguments are mapped over their first axis. `axis_size` is needed only if nothing is mapped.
    Within `fun`, `lax.psum` and its kin combine the examples along the axis named `axis_name`.
    """
    require_callable("vmap", fun)
    in_axes, out_axes = snapshot(in_axes), snapshot(out_axes)
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @entry_point
    def mapped(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments("vmap", fun, args, kwargs)
        axes = _leaf_axes("in_axes", in_axes, args, "the tuple of positional arguments")
        axes += [0] * (len(arguments.leaves) - len(axes))
        arrays = {}
        for index, axis in enumerate(axes):
            if axis is not None:
                x = arguments.array(index)
                axis = _checked("in_axes", axis, x, arguments.names[index])
                arrays[index] = prim.move_axis(x, axis, 0) if axis else x
        size = _common_size({arguments.names[i]: x.shape[0] for i, x in arrays.items()}, axis_size)

        inputs = {i: Input(row_type(x.type), x.weak) for i, x in arrays.items()}
        operands = list(arrays.values())
        if axis_name is not None:
            arguments.function = functools.partial(_call_with_named_axis, fun, axis_name, size)
            operands.append(prim.iota(size, INT32))
        staged = stage(arguments, inputs)
        staged = staged if current_trace() else staged.recognised(("vmap", size, axis_name))
        with overriding("batched_axis", axis_name):
            return _mapped(staged, operands, size, out_axes)

    options = in_axes, out_axes, axis_name, axis_size
    return keeping_jit(fun, Transformed(mapped, fun, (vmap, (fun, *options))), "vmap", *options)


def _call_with_named_axis(
    fun: Function, name: Hashable, size: int, /, *args: Any, **kwargs: Any
) -> Any:
    """Call `fun`, and give its trace one more input: the example's place along the axis."""
    assert context.trace is not None
    axis = NamedAxis(name, size, context.trace.new_input(Type((), INT32), f"axis_index({name!r})"))
    with overriding("named_axes", (*context.named_axes, axis)):
        return fun(*args, **kwargs)


def _mapped(staged: Staged, stacks: Sequence[Array], size: int, out_axes: Any) -> Any:
    """Run a staged function on all the examples at once, and put the axis into its results."""
    operands = [*stacks, *staged.captures]
    batched = (True,) * len(stacks) + (False,) * len(staged.captures)
    if current_trace():
        results = replay(staged.graph, list(zip(operands, batched, strict=True)), _batch_node)
    else:
        graph, has_axis = batch_graph(staged.graph, size, batched)
        results = list(zip(run(graph, operands), has_axis, strict=True))

    skeleton = staged.out_tree.unflatten(range(len(results)))
    places = _leaf_axes("out_axes", out_axes, skeleton, "the result")
    for index, (axis, (x, is_batched)) in enumerate(zip(places, results, strict=True)):
        # A custom rule may differ between the examples, where its function's result does not.
        is_in_doubt = axis is None and is_batched and size
        if is_in_doubt and not batch_graph(flattened(staged.graph), size, batched)[1][index]:
            results[index] = row_of(x, 0), False
    found = zip(results, places, tree.leaf_paths(staged.out_tree), strict=True)
    return staged.results([_place(result, size, axis, path) for result, axis, path in found])


def _leaf_axes(option: str, axes: Any, values: Any, subject: str) -> list[int | None]:
    try:
        found = tree.broadcast_prefix(axes, values, is_leaf=lambda axis: axis is None)
    except ValueError as error:
        raise ValueError(
            f"`{option}` must be one axis, or have the structure of {subject}, got {axes!r}.\n"
            f"{error}"
        ) from None
    try:
        return [None if axis is None else operator.index(axis) for axis in found]
    except TypeError:
        raise TypeError(f"`{option}` must hold integers and None, got {axes!r}.") from None


def _checked(option: str, axis: int, x: Array, name: str) -> int:
    if not -(ndim := x.ndim) <= axis < ndim:
        raise ShapeError(
            f"`vmap` has no axis {axis} to use in `{name}`, a {x.type}.\n"
            f"In `{option}`, name an axis that it has, or None if it is not mapped. "
            "A list is many arguments: make it one with `asarray`."
        )
    return axis % ndim


def _common_size(sizes: dict[str, int], axis_size: int | None) -> int:
    if axis_size is not None:
        sizes = {**sizes, "axis_size": operator.index(axis_size)}
    if not sizes:
        raise ValueError(
            "`vmap` needs an argument to map over, got none.\n"
            "Give one an axis in `in_axes`, or pass `axis_size`."
        )
    if len(set(sizes.values())) > 1:
        found = ", ".join(f"{size} for `{name}`" for name, size in sizes.items())
        raise ShapeError(
            f"`vmap` needs mapped axes of one size, got {found}.\n"
            "Put None in `in_axes` for an argument that is the same for every element."
        )
    return next(iter(sizes.values()))


def _place(result: Batched, size: int, axis: int | None, path: str) -> Array:
    """Move a result's batch axis to where `out_axes` asks for it."""
    x, has_axis = result
    if axis is None:
        if has_axis:
            raise ValueError(
                f"`out_axes` is None for `result{path}`, but it depends on a mapped argument.\n"
                "Give it an axis."
            )
        return x
    x = ensure_batched(x, has_axis, size)
    axis = _checked("out_axes", axis, x, f"result{path}")
    return prim.move_axis(x, 0, axis) if axis else x


def row_of(x: Array, index: int) -> Array:
    return prim.reshape(prim.slice_axis(x, 0, index, 1), x.shape[1:])


def row_type(x: Type) -> Type:
    return Type(x.shape[1:], x.dtype)


def stacked_type(x: Type, length: int) -> Type:
    return Type((length, *x.shape), x.dtype)


def widened(
    values: Sequence[Array], batched: Sequence[bool], wanted: Sequence[bool], size: int
) -> list[Array]:
    """Return the values, with a batch axis on those for which one is `wanted`."""
    rows = zip(values, batched, wanted, strict=True)
    return [
        ensure_batched(x, has_axis, size) if is_wanted else x for x, has_axis, is_wanted in rows
    ]


def ensure_batched(x: Array, is_batched: bool, size: int) -> Array:
    """Return `x` with a batch axis, whether or not it has one yet."""
    return x if is_batched else prim.broadcast_to(x, (size, *x.shape))


def batch_wholly(graph: Graph, size: int, batched: Flags) -> Graph:
    """Batch `graph` with the axis on every output, so that graphs batched apart still agree."""
    body, present = batch_graph(graph, size, batched)

    def whole(*inputs: Array) -> list[Array]:
        return widened(replay(body, inputs), present, [True] * len(present), size)

    if all(present):
        return body
    return body.derive(("widened", size), lambda: build_graph(whole, body.input_types))
