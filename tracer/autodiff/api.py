"""The derivatives that users take: `grad`, `value_and_grad`, `jvp`, `vjp` and `linearize`."""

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
from tracer.core.context import entry_point
from tracer.core.devices import Device
from tracer.core.dtypes import is_inexact
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import Flags, Graph, Type
from tracer.core.tracing import build_graph, current_trace, to_array
from tracer.core.tree import Partial
from tracer.eager.execution import run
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
from tracer.transforms.staging import Staged, stage_at


def grad(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Function:
    """Return the gradient of `fun`, which gives a float scalar, by the arguments at `argnums`.

    With `has_aux`, `fun` gives `(scalar, aux)` and its gradient function gives `(gradient, aux)`.
    By a complex `z = x + 1j * y`, the gradient is `df/dx - 1j * df/dy`. The scalar may be complex
    only if `fun` is promised to be `holomorphic`.
    """
    return derivative_function("grad", _gradient, fun, argnums, has_aux, holomorphic)


def value_and_grad(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Function:
    """Return a function like that of `grad`, which gives `(what fun gives, gradient)`."""
    return derivative_function("value_and_grad", _gradient, fun, argnums, has_aux, holomorphic)


def derivative_function(
    transform: str,
    compute: Function,
    fun: Function,
    argnums: int | Sequence[int],
    has_aux: bool,
    holomorphic: bool,
) -> Function:
    """Make a transform, where `compute(call, arguments' tree)` gives a value and a derivative."""
    require_callable(transform, fun)
    checked_positions("argnums", argnums)
    argnums = snapshot(argnums)
    are_several = isinstance(argnums, Sequence)

    @entry_point
    def derivative(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(
            transform, fun, args, kwargs, positions("argnums", argnums, len(args))
        )
        structure = arguments.tree if are_several else arguments.tree.children[0]
        value, result = compute(
            Differentiable(arguments, has_aux, holomorphic=holomorphic), structure
        )
        if transform == "value_and_grad":
            return value, result
        return (result, value[1]) if has_aux else result

    recipe = derivative_function, (transform, compute, fun, argnums, has_aux, holomorphic)
    transformed = Transformed(derivative, fun, recipe)
    return keeping_jit(fun, transformed, transform, compute, argnums, has_aux, holomorphic)


def _gradient(call: "Differentiable", structure: tree.TreeDef) -> tuple[Any, Any]:
    """Return the function's result, if that is wanted, and the gradient of its scalar."""
    graph, varying, count = call.staged.graph, call.varying, len(call.primals)
    dtype = call.scalar_type().dtype
    with_value = call.has_aux or call.arguments.transform == "value_and_grad"

    def both(*operands: Array) -> list[Array]:
        outputs, pull_back = _reversed(graph, operands, varying[:count], call.device)
        gradients = pull_back([prim.full((), 1, dtype)], Cotangent)
        return [*gradients, *outputs] if with_value else gradients

    if current_trace() or call.device:
        found = both(*call.operands)
    else:  # In one graph, each residual goes as soon as it has been used.
        build = functools.partial(build_graph, both, graph.input_types)
        found = run(graph.derive(("gradient", varying, with_value), build), call.operands)
    value = call.staged.results(found[count:]) if with_value else None
    return value, _like(structure, [x.weak for x in call.primals], found)


@entry_point
def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `fun(*primals)`, and a function from its cotangent to a tuple of the primals' own.

    With `has_aux`, `fun` gives `(result, aux)`, and `aux` comes third. The cotangent of an
    integer or boolean primal is zeros of its own dtype. The function is a pytree of the values
    that it needs, so it can pass into and out of `jit`.
    """
    call = Differentiable(Arguments("vjp", fun, primals, {}), has_aux, allow_integers=True)
    value, pull_back = call.reverse()
    structure, types = call.out_tree, call.out_types
    names = [f"result{path}" for path in tree.leaf_paths(structure)]

    @entry_point
    def checked(pull_back: Function, cotangent: Any) -> Any:
        return pull_back(matching_leaves("cotangent", cotangent, structure, types, names))

    pullback = Partial(checked, pull_back)
    return (value[0], pullback, value[1]) if has_aux else (value, pullback)


@entry_point
def jvp(
    fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Return `fun(*primals)`, and its derivative in the direction of `tangents`.

    With `has_aux`, `fun` gives `(result, aux)`, and `aux` comes third. An integer or boolean
    primal does not vary: pass zeros of its shape as its tangent.
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError(
            f"`jvp` needs a tuple of primals and one of tangents, got {type(primals).__name__} and "
            f"{type(tangents).__name__}.\nFor one argument, write `jvp(f, (x,), (t,))`."
        )
    arguments = Arguments("jvp", fun, primals, {})
    call = Differentiable(arguments, has_aux, allow_integers=True)
    types = [x.type for x in call.primals]
    seeds = matching_leaves("tangent", tuple(tangents), arguments.tree, types, arguments.names)
    value, derivative = call.forward(seeds)
    return (value[0], derivative, value[1]) if has_aux else (value, derivative)


@entry_point
def linearize(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `fun(*primals)`, and a function from tangents of the primals to its tangent.

    Unlike `jvp`, it computes `fun` once for any number of tangents. With `has_aux`, `fun` gives
    `(result, aux)`, and `aux` comes third.
    """
    arguments = Arguments("linearize", fun, primals, {})
    call = Differentiable(arguments, has_aux, allow_integers=True)
    value, push_forward = call.linear()
    structure, types, names = arguments.tree, [x.type for x in call.primals], arguments.names

    @entry_point
    def checked(push_forward: Function, *tangents: Any) -> Any:
        return push_forward(matching_leaves("tangent", tangents, structure, types, names))

    derivative = Partial(checked, push_forward)
    return (value[0], derivative, value[1]) if has_aux else (value, derivative)


class Differentiable:
    """This traces one call to differentiate. Its `out_tree` and `out_types` leave out aux."""

    def __init__(
        self,
        arguments: Arguments,
        has_aux: bool,
        allow_integers: bool = False,
        holomorphic: bool = False,
    ) -> None:
        self.holomorphic = holomorphic
        self.arguments, self.has_aux, self.primals = arguments, has_aux, arguments.arrays()
        for name, x in zip(arguments.names, self.primals, strict=True):
            if not is_inexact(x.dtype) and not allow_integers:
                raise DTypeError(
                    f"`{arguments.transform}` needs float arguments, got {x.type} for `{name}`.\n"
                    "Write 3.0 for 3, or use `.astype(float)`; or leave it out of the derivative."
                )
        self.staged = staged = stage_at(arguments, self.primals).recognised("derivative")
        self.operands = [*self.primals, *staged.captures]
        self.device = next(filter(None, [x.placement for x in self.operands]), None)
        floats = [is_inexact(x.dtype) for x in self.primals]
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
        if not is_inexact(type.dtype):
            raise DTypeError(f"{needs}, got {type}.\nIntegers and booleans have no derivative.")
        self.require_real("result", self.out_types)
        return type

    def require_real(self, role: str, types: Sequence[Type]) -> None:
        """Raise if a complex value needs more seeds than one, as it does unless `holomorphic`."""
        transform = self.arguments.transform
        if self.holomorphic:
            every = [*(x.type for x in self.primals), *self.out_types]
            if real := [type for type in every if type.dtype.kind != "c"]:
                raise DTypeError(
                    f"With `holomorphic=True`, `{transform}` needs complex arguments and results, "
                    f"got {real[0]}.\nWrite 3.0 + 0j for 3.0, or leave `holomorphic` out."
                )
        elif found := [type for type in types if type.dtype.kind == "c"]:
            raise DTypeError(
                f"`{transform}` needs a real {role}, got {found[0]}.\nPass `holomorphic=True` if "
                "the function is so, or else take `.real`, or use `jvp` or `vjp`."
            )

    def forward(self, seeds: Sequence[Array], *, is_sparse: bool = False) -> tuple[Any, Any]:
        """Return the function's result, and the tangent of what is not aux."""
        graph, varying = jvp_graph(self.staged.graph, self.varying)
        seeds = [_following(x, self.device) for x in compress(seeds, self.varying)]
        if is_sparse:
            outputs = replay_on_masked(graph, [*self.operands, *map(_sparse, seeds)])
        else:
            outputs = run(graph, [*self.operands, *seeds])
        count = len(varying)
        return self.staged.results(outputs[:count]), self._tangent(outputs[count:], varying)

    def linear(self) -> tuple[Any, Callable[[Sequence[Array]], Any]]:
        """Return the result, and a function from flat tangents to that of what is not aux."""
        forward, linear, varying = linearise(self.staged.graph, self.varying)
        outputs = run(forward, self.operands)
        residuals = [x.new_handle(False) for x in outputs[len(varying) :]]

        def push_forward(saved: Sequence[Any], seeds: Sequence[Array]) -> Any:
            seeds = [_following(x, self.device) for x in compress(seeds, self.varying)]
            return self._tangent(run(linear, [*_residuals(saved, linear), *seeds]), varying)

        return self.staged.results(outputs[: len(varying)]), Partial(push_forward, residuals)

    def _tangent(self, outputs: Sequence[Array], varying: Sequence[bool]) -> Any:
        found = zip(spread(outputs, varying), self.out_types, strict=False)
        tangents = [_zeros(type, self.device) if t is None else t for t, type in found]
        return self.staged._replace(out_tree=self.out_tree).results(tangents)

    def reverse(self, *, is_sparse: bool = False) -> tuple[Any, Callable[[Sequence[Array]], Any]]:
        """Return the result, and a function from flat cotangents to those of the arguments."""
        given = self.varying[: len(self.primals)]
        outputs, pull_back = _reversed(self.staged.graph, self.operands, given, self.device)
        # Holding `self` would keep the arguments alive.
        structure, weak = self.arguments.tree, [x.weak for x in self.primals]

        def cotangents(pull_back: Function, seeds: Sequence[Array]) -> Any:
            return _like(structure, weak, pull_back(seeds, _sparse if is_sparse else Cotangent))

        return self.staged.results(outputs), Partial(cotangents, pull_back)


def _reversed(
    graph: Graph, inputs: Sequence[Array], given: Flags, device: Device | None
) -> tuple[list[Array], Callable[..., list[Array]]]:
    """Run `graph` forwards, and return its outputs and a function from seeds to cotangents.

    `given` has a flag for each input that is to get a cotangent, which says whether it varies.
    """
    forward, linear, varying = linearise(graph, given + (False,) * (len(inputs) - len(given)))
    outputs = run(forward, inputs)
    residuals = [x.new_handle(False) for x in outputs[len(varying) :]]

    def pull_back(saved: Sequence[Any], seeds: Sequence[Array], kind: Function) -> list[Array]:
        operands: list[Any] = [*_residuals(saved, linear), *linear.input_types[len(saved) :]]
        cotangents: list[Cotangent | None] = [
            kind(_following(x, device)) for x in compress(seeds, varying)
        ]
        cotangents += [None] * (len(linear.outputs) - len(cotangents))
        found = transpose.pull_back(linear, operands, cotangents, run, keep_masks=False)
        pairs = zip(spread(found[len(saved) :], given), graph.input_types, strict=False)
        return [cotangent.value if cotangent else _zeros(type, device) for cotangent, type in pairs]

    return outputs[: len(varying)], Partial(pull_back, residuals)


def _like(structure: tree.TreeDef, weak: Sequence[bool], leaves: Sequence[Array]) -> Any:
    return structure.unflatten([x.new_handle(flag) for x, flag in zip(leaves, weak, strict=False)])


def _sparse(seed: Array) -> Cotangent:
    """Return a seed whose zeros contribute nothing, even where a slope is infinite."""
    return Cotangent(seed, prim.not_equal(seed, 0))


def _following(x: Array, device: Device | None) -> Array:
    """Put `x` on the arguments' device, even if the derivative needs none of their values."""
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


def matching_leaves(
    role: str,
    given: Any,
    structure: tree.TreeDef,
    types: Sequence[Type],
    names: Sequence[str],
    floats_only: bool = True,
) -> list[Array]:
    """Return the leaves of a tangent or the like, which must be as the values it belongs to."""
    leaves, found = tree.flatten(given)
    if not found.pairs_with(structure):
        raise TypeError(f"The {role}s must have the structure {structure}, got {found}.")
    ignored = [floats_only and not is_inexact(type.dtype) for type in types]
    return [
        matching_array(leaf, type, f"The {role} of `{name}`", name, False, is_ignored)
        for leaf, type, name, is_ignored in zip(leaves, types, names, ignored, strict=True)
    ]


def _residuals(given: Sequence[Any], linear: Graph) -> list[Array]:
    """Return the leaves of a function from `vjp` or `linearize`, which a caller may have mapped."""
    arrays = [to_array(x).with_weak(False) for x in given]
    found, expected = [x.type for x in arrays], linear.input_types[: len(arrays)]
    if found != expected:
        raise ShapeError(
            f"This derivative was made with values of the types {expected}, but now holds {found}."
            "\nIf `vmap` or `scan` returned it, call it inside another that takes it apart again."
        )
    return arrays


def matching_array(
    given: Any, type: Type, subject: str, name: str, weak: bool = False, is_ignored: bool = False
) -> Array:
    """Return `given` with the type of the value `name`. If it `is_ignored`, any dtype will do."""
    advice = f"Give it the shape and dtype of `{name}`, as `ones_like` does."
    x = named_array(given, f"{subject} is no array", advice)
    if (weak or x.weak) and type.dtype.kind in ("c" if x.dtype.kind == "c" else "fc"):
        x = prim.convert(x, type.dtype)
    if x.shape != type.shape or (x.dtype != type.dtype and not is_ignored):
        error = ShapeError if x.shape != type.shape else DTypeError
        raise error(f"{subject} must be {type}, got {x.type}.\n{advice}")
    return x
