"""`eval_shape`, and the description of an array that it takes and gives."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tracer.core import dtypes, tree
from tracer.core.array import Array
from tracer.core.graph import Graph, Shape, Type
from tracer.core.modes import entry_point
from tracer.transforms.arguments import (
    Arguments,
    Function,
    Transformed,
    positions,
    require_callable,
)
from tracer.transforms.staging import Input, stage


@dataclass(frozen=True)
class ShapeDtypeStruct:
    """The shape and dtype of an array, without its values."""

    shape: Shape
    dtype: dtypes.DType
    weak_type: bool = False

    def __post_init__(self) -> None:
        try:
            shape = tuple(map(operator.index, self.shape))
        except TypeError:
            raise TypeError(
                f"A shape must be a sequence of integers, got {self.shape!r}.\n"
                "Write `(n,)` for a vector, and `()` for a scalar."
            ) from None
        if any(size < 0 for size in shape):
            raise ValueError(f"A shape must have no negative size, got {shape}.")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", dtypes.canonical(self.dtype))

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def described_inputs(arguments: Arguments) -> dict[int, Input]:
    """An input for each leaf, which may be an array or a `ShapeDtypeStruct`."""
    inputs = {}
    for index, leaf in enumerate(arguments.leaves):
        if isinstance(leaf, ShapeDtypeStruct):
            inputs[index] = Input(leaf.type, leaf.weak_type)
        else:
            x = arguments.array(index, borrow=True)
            inputs[index] = Input(x.type, x.weak)
    return inputs


@entry_point
def eval_shape(fun: Function, *args: Any, **kwargs: Any) -> Any:
    """What `fun(*args, **kwargs)` gives, with a `ShapeDtypeStruct` for each array.

    Nothing is computed, so a `ShapeDtypeStruct` may stand for any array among the arguments too.
    """
    require_callable("eval_shape", fun)
    arguments = Arguments("eval_shape", fun, args, kwargs)
    staged = stage(arguments, described_inputs(arguments))
    results = zip(staged.graph.output_types, staged.out_weak, strict=True)
    return staged.out_tree.unflatten(ShapeDtypeStruct(*type, weak) for type, weak in results)


# Looking at what a function does: its graph, and when it has finished.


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
