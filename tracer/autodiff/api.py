"""`grad`, `value_and_grad`, `jvp`, `vjp` and `linearize`."""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from types import NoneType
from typing import Any

from tracer import primitives as prim
from tracer.autodiff import transpose
from tracer.autodiff.jvp import jvp_graph, linearise, spread
from tracer.autodiff.masks import replay_on_masked
from tracer.core import tree
from tracer.core.array import Array, Concrete, placed
from tracer.core.devices import Device
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import Flags, Graph, Type
from tracer.core.modes import entry_point
from tracer.core.tracing import build_graph, current_trace
from tracer.eager.interpreter import run
from tracer.primitives.cotangent import Cotangent
from tracer.transforms.arguments import (
    Arguments,
    Function,
    Transformed,
    checked_positions,
    keeping_jit,
    named_array,
    positions,
    require_callable,
    snapshot,
)
from tracer.transforms.staging import Input, Staged, stage


def grad(fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """The gradient of `fun`, which gives a float scalar, by the arguments at `argnums`.

    With `has_aux`, `fun` gives `(scalar, aux)` and its gradient function gives `(gradient, aux)`.
    """
    return _gradient_function("grad", fun, argnums, has_aux)


def value_and_grad(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """Like `grad`, but the function made gives `(what fun gives, gradient)`."""
    return _gradient_function("value_and_grad", fun, argnums, has_aux)


def _gradient_function(
    transform: str, fun: Function, argnums: int | Sequence[int], has_aux: bool
) -> Function:
    require_callable(transform, fun)
    checked_positions("argnums", argnums)
    argnums = snapshot(argnums)
    are_several, with_value = isinstance(argnums, Sequence), transform == "value_and_grad"

    @entry_point
    def gradient(*args: Any, **kwargs: Any) -> Any:
        traced = positions("argnums", argnums, len(args))
        call = Differentiable(Arguments(transform, fun, args, kwargs, traced), has_aux)
        value, gradients = call.gradient(with_value or has_aux)
        gradients = gradients if are_several else gradients[0]
        if with_value:
            return value, gradients
        return (gradients, value[1]) if has_aux else gradients

    recipe = _gradient_function, (transform, fun, argnums, has_aux)
    return keeping_jit(fun, Transformed(gradient, fun, recipe), transform, argnums, has_aux)


@entry_point
def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and a function from a cotangent of that to a tuple of the primals' own.

    With `has_aux`, `fun` gives `(result, aux)`, and `aux` comes third. The cotangent of an
    integer or boolean primal is zeros of its own dtype.
    """
    require_callable("vjp", fun)
    call = Differentiable(Arguments("vjp", fun, primals, {}), has_aux, allow_integers=True)
    value, pull_back = call.reverse()
    names = [f"result{path}" for path in tree.leaf_paths(call.out_tree)]

    @entry_point
    def pullback(cotangent: Any) -> Any:
        return pull_back(_matching("cotangent", cotangent, call.out_tree, call.out_types, names))

    return (value[0], pullback, value[1]) if has_aux else (value, pullback)


@entry_point
def jvp(
    fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`fun(*primals)`, and its derivative in the direction of `tangents`.

    With `has_aux`, `fun` gives `(result, aux)`, and `aux` comes third. An integer or boolean
    primal does not vary: pass zeros of its shape as its tangent.
    """
    require_callable("jvp", fun)
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError(
            f"`jvp` needs a tuple of primals and one of tangents, got {type(primals).__name__} and "
            f"{type(tangents).__name__}.\nFor one argument, write `jvp(f, (x,), (t,))`."
        )
    arguments = Arguments("jvp", fun, primals, {})
    call = Differentiable(arguments, has_aux, allow_integers=True)
    types = [x.type for x in call.primals]
    seeds = _matching("tangent", tuple(tangents), arguments.tree, types, arguments.names)
    value, derivative = call.forward(seeds)
    return (value[0], derivative, value[1]) if has_aux else (value, derivative)


@entry_point
def linearize(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and a function from tangents of the primals to the tangent of that.

    Unlike `jvp`, it computes `fun` once for any number of tangents. With `has_aux`, `fun` gives
    `(result, aux)`, and `aux` comes third.
    """
    require_callable("linearize", fun)
    arguments = Arguments("linearize", fun, primals, {})
    call = Differentiable(arguments, has_aux, allow_integers=True)
    value, push_forward = call.linear()
    types = [x.type for x in call.primals]

    @entry_point
    def derivative(*tangents: Any) -> Any:
        return push_forward(_matching("tangent", tangents, arguments.tree, types, arguments.names))

    return (value[0], derivative, value[1]) if has_aux else (value, derivative)


class Differentiable:
    """One traced call of a function to differentiate. `out_tree` and `out_types` leave out aux."""

    def __init__(self, arguments: Arguments, has_aux: bool, allow_integers: bool = False) -> None:
        self.arguments = arguments
        self.primals = [arguments.array(index) for index in range(len(arguments.leaves))]
        for name, x in zip(arguments.names, self.primals, strict=True):
            if x.dtype.kind != "f" and not allow_integers:
                raise DTypeError(
                    f"`{arguments.transform}` needs float arguments, got {x.type} for `{name}`.\n"
                    "Write 3.0 for 3, or use `.astype(float)`; or leave it out of the derivative."
                )
        inputs = {index: Input(x.type, x.weak, x) for index, x in enumerate(self.primals)}
        self.staged = staged = stage(arguments, inputs).recognised("derivative")
        self.operands = [*self.primals, *staged.captures]
        self.device = next(filter(None, [x.placement for x in self.operands]), None)
        floats = [x.dtype.kind == "f" for x in self.primals]
        self.varying = (*floats, *[False] * len(staged.captures))
        self.out_tree = _without_aux(arguments.transform, staged) if has_aux else staged.out_tree
        self.out_types = staged.graph.output_types[: self.out_tree.num_leaves]

    def scalar_type(self) -> Type:
        needs = f"`{self.arguments.transform}` needs a function that returns one float scalar"
        if self.out_tree.kind is not None:
            advice = "To return more, return `(scalar, rest)` and pass `has_aux=True`"
            if self.out_tree.kind is NoneType:
                advice = "Check that it ends with a `return`"
            raise TypeError(f"{needs}, got {self.out_tree}.\n{advice}.")
        (type,) = self.out_types
        if type.shape:
            raise ShapeError(
                f"{needs}, got {type}.\n"
                "Reduce it with `.sum()` or `.mean()`, or use `vmap(grad(f))` or `vjp`."
            )
        if type.dtype.kind != "f":
            raise DTypeError(f"{needs}, got {type}.\nIntegers and booleans have no derivative.")
        return type

    def forward(self, seeds: Sequence[Array], *, is_sparse: bool = False) -> tuple[Any, Any]:
        """The function's result, and the tangent of what is not aux."""
        graph, varying = jvp_graph(self.staged.graph, self.varying)
        seeds = [_following(x, self.device) for x in compress(seeds, self.varying)]
        if is_sparse:
            outputs = replay_on_masked(graph, [*self.operands, *map(_sparse, seeds)])
        else:
            outputs = run(graph, [*self.operands, *seeds])
        count = len(varying)
        return self.staged.results(outputs[:count]), self._tangent(outputs[count:], varying)

    def linear(self) -> tuple[Any, Callable[[Sequence[Array]], Any]]:
        """The function's result, and a function from flat tangents to that of what is not aux."""
        forward, linear, varying = linearise(self.staged.graph, self.varying)
        outputs = run(forward, self.operands)
        residuals = [x.new_handle(False) for x in outputs[len(varying) :]]

        def push_forward(seeds: Sequence[Array]) -> Any:
            seeds = [_following(x, self.device) for x in compress(seeds, self.varying)]
            return self._tangent(run(linear, [*residuals, *seeds]), varying)

        return self.staged.results(outputs[: len(varying)]), push_forward

    def _tangent(self, outputs: Sequence[Array], varying: Sequence[bool]) -> Any:
        found = zip(spread(outputs, varying), self.out_types, strict=False)
        tangents = [_zeros(type, self.device) if t is None else t for t, type in found]
        return self.staged._replace(out_tree=self.out_tree).results(tangents)

    def reverse(self, *, is_sparse: bool = False) -> tuple[Any, Callable[[Sequence[Array]], Any]]:
        """The function's result, and a function from flat cotangents to those of the arguments."""
        given = self.varying[: len(self.primals)]
        outputs, pull_back = _reversed(self.staged.graph, self.operands, given, self.device)
        # Holding `self` would keep the arguments alive.
        structure, weak = self.arguments.tree, [x.weak for x in self.primals]

        def cotangents(seeds: Sequence[Array]) -> Any:
            return _like(structure, weak, pull_back(seeds, _sparse if is_sparse else Cotangent))

        return self.staged.results(outputs), cotangents

    def gradient(self, with_value: bool) -> tuple[Any, Any]:
        """The function's result, if that is wanted, and the gradients of its scalar."""
        graph, varying, count = self.staged.graph, self.varying, len(self.primals)
        dtype = self.scalar_type().dtype

        def both(*operands: Array) -> list[Array]:
            outputs, pull_back = _reversed(graph, operands, varying[:count], self.device)
            gradients = pull_back([prim.full((), 1, dtype)], Cotangent)
            return [*gradients, *outputs] if with_value else gradients

        if current_trace() or self.device:
            found = both(*self.operands)
        else:  # In one graph, each residual goes as soon as it has been used.
            build = functools.partial(build_graph, both, graph.input_types)
            found = run(graph.derive(("gradient", varying, with_value), build), self.operands)
        value = self.staged.results(found[count:]) if with_value else None
        return value, _like(self.arguments.tree, [x.weak for x in self.primals], found)


def _reversed(
    graph: Graph, inputs: Sequence[Array], given: Flags, device: Device | None
) -> tuple[list[Array], Callable[..., list[Array]]]:
    """The outputs of `graph`, and a function from seeds for the first of those to cotangents.

    `given` has a flag for each input that is to get a cotangent, which says whether it varies.
    """
    forward, linear, varying = linearise(graph, given + (False,) * (len(inputs) - len(given)))
    outputs = run(forward, inputs)
    residuals = [x.new_handle(False) for x in outputs[len(varying) :]]
    operands: list[Array | Type] = [*residuals, *linear.input_types[len(residuals) :]]

    def pull_back(seeds: Sequence[Array], kind: Callable[[Array], Cotangent]) -> list[Array]:
        cotangents: list[Cotangent | None] = [
            kind(_following(x, device)) for x in compress(seeds, varying)
        ]
        cotangents += [None] * (len(linear.outputs) - len(cotangents))
        found = transpose.pull_back(linear, operands, cotangents, run, keep_masks=False)
        pairs = zip(spread(found[len(residuals) :], given), graph.input_types, strict=False)
        return [cotangent.value if cotangent else _zeros(type, device) for cotangent, type in pairs]

    return outputs[: len(varying)], pull_back


def _like(structure: tree.TreeDef, weak: Sequence[bool], leaves: Sequence[Array]) -> Any:
    return structure.unflatten([x.new_handle(flag) for x, flag in zip(leaves, weak, strict=False)])


def _sparse(seed: Array) -> Cotangent:
    """A seed whose zeros contribute nothing, even where a slope is infinite."""
    return Cotangent(seed, prim.not_equal(seed, 0))


def _following(x: Array, device: Device | None) -> Array:
    """A derivative may need none of the arguments' values, and must be on their device even so."""
    if device is None or type(x) is not Concrete or current_trace():
        return x
    return placed(x.value, x.weak, device)


def _zeros(type: Type, device: Device | None) -> Array:
    return prim.broadcast_to(_following(prim.full((), 0, type.dtype), device), type.shape)


def _without_aux(transform: str, staged: Staged) -> tree.TreeDef:
    kind, children = staged.out_tree.kind, staged.out_tree.children
    if kind is None or not issubclass(kind, tuple | list) or len(children) != 2:
        raise TypeError(
            f"With `has_aux=True`, `{transform}` needs a function that returns a pair, got "
            f"{staged.out_tree}.\nReturn `(result, aux)`, or leave `has_aux` out."
        )
    return children[0]


def _matching(
    role: str, given: Any, structure: tree.TreeDef, types: Sequence[Type], names: Sequence[str]
) -> list[Array]:
    """The leaves of a tangent or cotangent, which must be like the values that it belongs to."""
    leaves, found = tree.flatten(given)
    if not found.pairs_with(structure):
        raise TypeError(f"The {role}s must have the structure {structure}, got {found}.")
    arrays = []
    for leaf, type, name in zip(leaves, types, names, strict=True):
        advice = f"Give it the shape and dtype of `{name}`, as `ones_like` does."
        x = named_array(leaf, f"The {role} of `{name}` is no array", advice)
        if x.weak and type.dtype.kind == "f":
            x = prim.convert(x, type.dtype)
        if x.shape != type.shape or (x.dtype != type.dtype and type.dtype.kind == "f"):
            error = ShapeError if x.shape != type.shape else DTypeError
            raise error(f"The {role} of `{name}` must be {type}, got {x.type}.\n{advice}")
        arrays.append(x)
    return arrays
