"""`jacfwd`, `jacrev` and `hessian`, which batch a JVP or a VJP over every unit vector."""

import functools
from collections.abc import Sequence
from typing import Any

from tracer import primitives as prim
from tracer.autodiff.api import Differentiable, derivative_function
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.dtypes import INT64, is_inexact
from tracer.core.errors import DTypeError
from tracer.core.graph import Type
from tracer.transforms.arguments import Function
from tracer.transforms.vmap import vmap


def jacfwd(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Function:
    """Return the Jacobian of `fun` in forward mode, which suits few inputs and many outputs.

    It has the structure of the result, with that of the arguments at `argnums` in each leaf. A
    block's shape is the result's followed by the argument's. With `has_aux`, `fun` gives
    `(result, aux)` and the function made gives `(Jacobian, aux)`.
    """
    return derivative_function("jacfwd", _by_columns, fun, argnums, has_aux, holomorphic)


def jacrev(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Function:
    """Return the Jacobian as `jacfwd` does, but in reverse mode, which suits few outputs."""
    return derivative_function("jacrev", _by_rows, fun, argnums, has_aux, holomorphic)


def hessian(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Function:
    """Return the second derivatives of `fun`: the Jacobian of its Jacobian."""
    first = derivative_function("hessian", _by_rows, fun, argnums, has_aux, holomorphic)
    return derivative_function("hessian", _by_columns, first, argnums, has_aux, holomorphic)


def _by_columns(call: Differentiable, structure: tree.TreeDef) -> tuple[Any, Any]:
    types = [x.type for x in call.primals]
    call.require_real("argument", types)
    size, basis = _basis(types)
    forward = functools.partial(call.forward, is_sparse=size > 1)
    value, columns = vmap(forward, out_axes=(None, -1), axis_size=size)(basis)
    blocks = [structure.unflatten(_split(y, y.ndim - 1, types)) for y in tree.leaves(columns)]
    return value, call.out_tree.unflatten(blocks)


def _by_rows(call: Differentiable, structure: tree.TreeDef) -> tuple[Any, Any]:
    for path, type in zip(tree.leaf_paths(call.out_tree), call.out_types, strict=True):
        if not is_inexact(type.dtype):
            raise DTypeError(
                f"`{call.arguments.transform}` needs float results, got {type} for "
                f"`result{path}`.\nReturn it as `(result, aux)` and pass `has_aux=True`."
            )
    call.require_real("result", call.out_types)
    value, pull_back = call.reverse(is_sparse=sum(type.size for type in call.out_types) > 1)
    size, basis = _basis(call.out_types)
    rows = tree.leaves(vmap(pull_back, axis_size=size)(basis))
    by_argument = [_split(x, 0, call.out_types) for x in rows]
    blocks = [[pieces[i] for pieces in by_argument] for i in range(len(call.out_types))]
    return value, call.out_tree.unflatten(map(structure.unflatten, blocks))


def _basis(types: Sequence[Type]) -> tuple[int, list[Array]]:
    """Return how many elements these types hold, and the unit vectors along a new first axis."""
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
