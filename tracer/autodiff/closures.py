"""Derivatives of functions that close over traced values, which a custom rule cannot reach.

`closure_convert` makes such values arguments. `custom_gradient` takes a rule that is itself a
closure, and `linear_transpose` transposes a function as it is written.
"""

import functools
from collections.abc import Sequence
from typing import Any

from tracer.autodiff.api import matching_leaves
from tracer.autodiff.custom import custom_vjp
from tracer.autodiff.jvp import with_zeros
from tracer.autodiff.partial_eval import after_known_part, separate
from tracer.autodiff.transpose import pull_back
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.context import entry_point
from tracer.core.dtypes import is_inexact
from tracer.core.errors import DTypeError, NonlinearError
from tracer.core.graph import Graph, Type, prune
from tracer.core.tracing import Tracer, replay
from tracer.eager.execution import run
from tracer.primitives.cotangent import Cotangent
from tracer.transforms.arguments import Arguments, Function, require_callable
from tracer.transforms.inspection import described_inputs
from tracer.transforms.staging import stage


@entry_point
def closure_convert(fun: Function, *example_args: Any) -> tuple[Function, list[Array]]:
    """Return `fun` as a function of `(*args, *values)`, and the traced values that it closes over.

    The new function takes only arguments of the examples' structure, shapes and dtypes.
    """
    arguments = Arguments("closure_convert", fun, example_args, {})
    staged = stage(arguments, described_inputs(arguments))
    hoisted: list[Array] = [x for x in staged.captures if isinstance(x, Tracer)]
    kept = [None if isinstance(x, Tracer) else x for x in staged.captures]
    staged, count = staged._replace(captures=[]), len(arguments.leaves)
    structure = tree.structure((*example_args, *hoisted))
    types = [*staged.graph.input_types[:count], *(x.type for x in hoisted)]
    names = [*arguments.names, *(f"values[{index}]" for index in range(len(hoisted)))]

    @entry_point
    def converted(*args: Any) -> Any:
        leaves = matching_leaves("argument", args, structure, types, names, floats_only=False)
        values = iter(leaves[count:])
        captures = [next(values) if x is None else x for x in kept]
        return staged.results(replay(staged.graph, [*leaves[:count], *captures]))

    return converted, hoisted


def custom_gradient(fun: Function) -> Function:
    """Make a function of one that gives `(result, rule)`, whose rule reverse mode then uses.

    `rule(cotangent)` gives a tuple of the arguments' cotangents, or for one argument that alone.
    """
    require_callable("custom_gradient", fun)

    @custom_vjp
    @functools.wraps(fun)
    def wrapped(*args: Any) -> Any:
        return fun(*args)[0]

    def forward(*args: Any) -> Any:
        result, rule = fun(*args)
        return result, (rule, tree.structure(args))

    def backward(residuals: Any, cotangent: Any) -> Any:
        rule, structure = residuals
        found = rule(cotangent)
        is_bare = len(structure.children) == 1 and tree.structure((found,)) == structure
        return (found,) if is_bare else found

    wrapped.defvjp(forward, backward)
    return wrapped


@entry_point
def linear_transpose(fun: Function, *primals: Any) -> Function:
    """Return the transpose of the linear `fun`, from a cotangent to a tuple of the primals' own.

    Unlike `vjp`, it never computes `fun`, so a `ShapeDtypeStruct` may stand for any primal.
    """
    arguments = Arguments("linear_transpose", fun, primals, {})
    staged = stage(arguments, described_inputs(arguments))
    structure, types = arguments.tree, staged.graph.input_types[: len(arguments.leaves)]
    for name, type in zip(arguments.names, types, strict=True):
        if not is_inexact(type.dtype):
            raise DTypeError(f"`linear_transpose` needs float arguments, got {type} for `{name}`.")
    names = [f"result{path}" for path in tree.leaf_paths(staged.out_tree)]

    @entry_point
    def transposed(cotangent: Any) -> Any:
        graph = staged.graph
        seeds = matching_leaves("cotangent", cotangent, staged.out_tree, graph.output_types, names)
        return structure.unflatten(apply_transpose(graph, [*types, *staged.captures], seeds))

    return transposed


def apply_transpose(
    graph: Graph, operands: Sequence[Array | Type], seeds: Sequence[Array]
) -> list[Array]:
    """Return the cotangents of the operands that are given as types, in which `graph` is linear."""
    linear = tuple(isinstance(x, Type) for x in operands)
    silent = graph.derive("without effects", lambda: prune(after_known_part(graph, set())))
    cotangents = list(map(Cotangent, seeds))
    try:
        found = pull_back(separate(silent, linear)[0], operands, cotangents, run, keep_masks=False)
    except NonlinearError as error:
        fault = str(error).splitlines()[0].rpartition(", but ")[2]
        raise NonlinearError(
            f"Only a linear function has a transpose, but {fault}\n"
            "For the transpose of a function's derivative, use `vjp`."
        ) from None
    pairs = [
        (x.value if x else None, y)
        for x, y in zip(found, operands, strict=True)
        if isinstance(y, Type)
    ]
    return with_zeros([value for value, _ in pairs], [type for _, type in pairs])
