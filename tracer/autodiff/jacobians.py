"""`jacfwd`, `jacrev` and `hessian`: a derivative mapped over every direction."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tracer import primitives as prim
from tracer.autodiff.api import Differentiable
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.dtypes import INT64
from tracer.core.errors import DTypeError
from tracer.core.graph import Type
from tracer.core.modes import entry_point
from tracer.transforms.arguments import (
    Arguments,
    Function,
    Transformed,
    keeping_jit,
    positions,
    require_callable,
    snapshot,
)
from tracer.transforms.vmap import vmap

Blocks = list[list[Array]]
"""For each leaf of the result, its derivative by each leaf of the arguments."""


def jacfwd(fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """The Jacobian of `fun` in forward mode, which suits few inputs and many outputs.

    It has the structure of the result, with that of the arguments at `argnums` in each leaf. A
    block's shape is the result's followed by the argument's. With `has_aux`, `fun` gives
    `(result, aux)` and the function made gives `(Jacobian, aux)`.
    """
    return _jacobian("jacfwd", _by_columns, fun, argnums, has_aux)


def jacrev(fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Like `jacfwd`, but in reverse mode, which suits many inputs and few outputs."""
    return _jacobian("jacrev", _by_rows, fun, argnums, has_aux)


def hessian(fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """The second derivatives of `fun`: the Jacobian of its Jacobian."""
    first = _jacobian("hessian", _by_rows, fun, argnums, has_aux)
    return _jacobian("hessian", _by_columns, first, argnums, has_aux)


def _jacobian(
    transform: str,
    compute: Callable[[Differentiable], tuple[Any, Blocks]],
    fun: Function,
    argnums: int | Sequence[int],
    has_aux: bool,
) -> Function:
    require_callable(transform, fun)
    argnums = snapshot(argnums)

    @entry_point
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        traced = positions("argnums", argnums, len(args))
        arguments = Arguments(transform, fun, args, kwargs, traced)
        call = Differentiable(arguments, has_aux)
        value, blocks = compute(call)
        inner = arguments.tree if isinstance(argnums, Sequence) else arguments.tree.children[0]
        result = call.out_tree.unflatten(map(inner.unflatten, blocks))
        return (result, value[1]) if has_aux else result

    recipe = _jacobian, (transform, compute, fun, argnums, has_aux)
    return keeping_jit(
        fun, Transformed(jacobian, fun, recipe), transform, compute, argnums, has_aux
    )


def _by_columns(call: Differentiable) -> tuple[Any, Blocks]:
    types = [x.type for x in call.primals]
    size, basis = _basis(types)
    forward = functools.partial(call.forward, is_sparse=size > 1)
    value, columns = vmap(forward, out_axes=(None, -1), axis_size=size)(basis)
    return value, [_split(y, y.ndim - 1, types) for y in tree.leaves(columns)]


def _by_rows(call: Differentiable) -> tuple[Any, Blocks]:
    for path, type in zip(tree.leaf_paths(call.out_tree), call.out_types, strict=True):
        if type.dtype.kind != "f":
            raise DTypeError(
                f"`{call.arguments.transform}` needs float results, got {type} for "
                f"`result{path}`.\nReturn it as `(result, aux)` and pass `has_aux=True`."
            )
    value, pull_back = call.reverse(is_sparse=sum(type.size for type in call.out_types) > 1)
    size, basis = _basis(call.out_types)
    rows = tree.leaves(vmap(pull_back, axis_size=size)(basis))
    by_argument = [_split(x, 0, call.out_types) for x in rows]
    return value, [[blocks[i] for blocks in by_argument] for i in range(len(call.out_types))]


def _basis(types: Sequence[Type]) -> tuple[int, list[Array]]:
    """How many elements arrays of these types hold, and the unit vectors along a new first axis."""
    size, start, basis = sum(type.size for type in types), 0, []
    direction = prim.reshape(prim.iota(size, INT64), (size, 1))
    for type in types:
        is_unit = prim.equal(direction, prim.add(prim.iota(type.size, INT64), start))
        basis.append(prim.reshape(prim.convert(is_unit, type.dtype), (size, *type.shape)))
        start += type.size
    return size, basis


def _split(x: Array, axis: int, types: Sequence[Type]) -> list[Array]:
    """Cut the axis that runs over a basis into pieces with the shapes of `types`."""
    start, pieces = 0, []
    for type in types:
        piece = prim.slice_axis(x, axis, start, type.size)
        pieces.append(prim.reshape(piece, (*x.shape[:axis], *type.shape, *x.shape[axis + 1 :])))
        start += type.size
    return pieces
