"""Looking at what a function does: its graph, and when it has finished."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tracer.core import tree
from tracer.core.array import Array
from tracer.core.graph import Graph
from tracer.core.modes import entry_point
from tracer.transforms.arguments import Arguments, Function, positions, require_callable
from tracer.transforms.pickling import Transformed
from tracer.transforms.staging import stage

Tree = TypeVar("Tree")


def make_ir(fun: Function, static_argnums: int | Sequence[int] = ()) -> Callable[..., Graph]:
    """A function that gives the graph of `fun` for its arguments, ready to print."""
    require_callable("make_ir", fun)

    @entry_point
    def graph_of(*args: Any, **kwargs: Any) -> Graph:
        static = positions("static_argnums", static_argnums, len(args))
        traced: list[int | str] = [index for index in range(len(args)) if index not in static]
        return stage(Arguments("make_ir", fun, args, kwargs, [*traced, *sorted(kwargs)])).graph

    return Transformed(graph_of, fun, (make_ir, (fun, static_argnums)))


def block_until_ready(x: Tree) -> Tree:
    """Wait until every array in `x` has been computed, and return `x`."""
    for leaf in tree.leaves(x):
        if isinstance(leaf, Array):
            leaf.block_until_ready()
    return x
