"""Inspecting a function without running it, and choosing what runs while it is traced."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from tracer.core import dtypes, tree
from tracer.core.array import Array
from tracer.core.context import context, entry_point, setting
from tracer.core.errors import ConcretizationError, EscapedTracerError
from tracer.core.graph import Graph, Shape, Type
from tracer.core.tracing import resumed
from tracer.transforms.arguments import (
    Arguments,
    Function,
    Transformed,
    all_but,
    positions,
    require_callable,
)
from tracer.transforms.staging import Input, stage

Tree = TypeVar("Tree")


@dataclass(frozen=True)
class ShapeDtypeStruct:
    """This describes an array by its shape and dtype, without its values."""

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
    """Return an input for each leaf, which may be an array or a `ShapeDtypeStruct`."""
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
    """Return what `fun(*args, **kwargs)` gives, with a `ShapeDtypeStruct` for each array.

    Nothing is computed, so a `ShapeDtypeStruct` may stand for any array among the arguments too.
    """
    arguments = Arguments("eval_shape", fun, args, kwargs)
    staged = stage(arguments, described_inputs(arguments))
    results = zip(staged.graph.output_types, staged.out_weak, strict=True)
    return staged.out_tree.unflatten(ShapeDtypeStruct(*type, weak) for type, weak in results)


def make_ir(fun: Function, static_argnums: int | Sequence[int] = ()) -> Callable[..., Graph]:
    """Return a function that gives the graph of `fun` for its arguments, ready to print."""
    require_callable("make_ir", fun)

    @entry_point
    def graph_of(*args: Any, **kwargs: Any) -> Graph:
        traced = all_but(positions("static_argnums", static_argnums, len(args)), args, kwargs)
        return stage(Arguments("make_ir", fun, args, kwargs, traced)).graph

    return Transformed(graph_of, fun, (make_ir, (fun, static_argnums)))


def block_until_ready(x: Tree) -> Tree:
    """Wait until every array in `x` has been computed, and return `x`."""
    for leaf in tree.leaves(x):
        if isinstance(leaf, Array):
            leaf.block_until_ready()
    return x


@contextmanager
def ensure_compile_time_eval() -> Iterator[None]:
    """Within this, operations run at once even under a transform, and take no traced value.

    Python runs jitted functions and loops here, so that the guards of `jit` see what they read.
    """
    try:
        with setting("in_python", context.in_python or bool(context.trace)), resumed(None):
            yield
    except EscapedTracerError as error:
        raise ConcretizationError(
            "`ensure_compile_time_eval` needs values that are known while tracing, got a traced "
            "one.\nMake its operands within the block, or move the operation out of it."
        ) from error


@contextmanager
def named_scope(name: str) -> Iterator[None]:
    """Do nothing, as a block or a decorator: profiles name operations by their source lines."""
    yield


def named_call(fun: Function, *, name: str | None = None) -> Function:
    """Return `fun`, since profiles name operations by their source lines."""
    return fun
