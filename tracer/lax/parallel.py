"""Collectives over the examples of a `vmap` that has an `axis_name`.

All are made of one primitive, which gives each example the values of all. When its own `vmap`
batches it, the batch axis simply becomes an ordinary one, so it never reaches a back end.

    all_examples(x: f32[3]) -> f32[n, 3]        batched, is        x: f32[n, 3] itself
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.context import NamedAxis, context
from tracer.core.dtypes import INT32
from tracer.core.errors import ShapeError
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import bind
from tracer.numpy.arguments import checked_axis
from tracer.numpy.promotion import cast, operand
from tracer.primitives.cotangent import Cotangent
from tracer.transforms.vmap import ensure_batched, stacked_type

__all__ = [
    "all_gather", "all_to_all", "axis_index", "axis_size", "pmax", "pmean", "pmin", "ppermute",
    "pshuffle", "psum", "psum_scatter", "pswapaxes",
]  # fmt: skip


def _all_examples(x: Array, axis: NamedAxis) -> Array:
    # The position is an operand so that the node is batched even if `x` is not.
    return bind(all_examples_p, x, axis.position, name=axis.name, size=axis.size).with_weak(x.weak)


def _refuse(*operands: Any, name: Hashable, **_: Any) -> NoReturn:
    raise ValueError(
        f"A collective over the axis {name!r} needs all its examples at once, but stands in a "
        "branch or a loop in which they go different ways.\nMove it out, or choose with `where`."
    )


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], name: Hashable, size: int
) -> tuple[Array, Array]:
    axis = NamedAxis(name, size, primals[1])
    return _all_examples(primals[0], axis), _all_examples(tangents[0], axis)


def _transpose(
    cotangent: Cotangent, operands: Sequence[Any], name: Hashable, size: int
) -> list[Cotangent | None]:
    """Sum over the examples, each of which has used this one's value."""
    axis = NamedAxis(name, size, operands[1])
    total = prim.reduce_sum(_all_examples(cotangent.applied(), axis), (0,))
    return [Cotangent(_own(total, axis)), None]


def _batch(operands: Sequence[Array], batched: Sequence[bool], name: Hashable, size: int) -> Array:
    x, position = operands
    if context.batched_axis == name and batched[1]:
        return ensure_batched(x, batched[0], size)
    axis = NamedAxis(name, size, position[0] if batched[1] else position)
    return prim.move_axis(_all_examples(x, axis), 1, 0) if batched[0] else _all_examples(x, axis)


all_examples_p = Primitive(
    "all_examples",
    lambda x, position, name, size: stacked_type(x, size),
    _refuse,
    kind=Kind.EXTERNAL,
    jvp=_jvp,
    batch=_batch,
    transpose=_transpose,
    expand=_refuse,
)


def _own(x: Array, axis: NamedAxis) -> Array:
    """Return this example's row of `x`."""
    row: Array = x.at[axis.position].get(mode="clip")
    return row


def _named(name: Hashable) -> NamedAxis:
    for axis in reversed(context.named_axes):
        if axis.name == name:
            return axis
    raise NameError(
        f"Expected one of the named axes {[axis.name for axis in context.named_axes]}, got "
        f"{name!r}.\nCall the function under `vmap(f, axis_name={name!r})`. To combine several "
        "processes, use `tracer.distributed`."
    )


def _each(axis_name: Any) -> list[NamedAxis]:
    """Return the axes of a name, or of a tuple or list of names."""
    return list(map(_named, axis_name if isinstance(axis_name, tuple | list) else [axis_name]))


def axis_size(axis_name: Any) -> int:
    """Return the number of examples along a named axis, or along several."""
    return math.prod(axis.size for axis in _each(axis_name))


def axis_index(axis_name: Any) -> Array:
    """Return this example's place along a named axis, or in row-major order along several."""
    zero = prim.full((), 0, INT32)
    return functools.reduce(lambda n, axis: n * axis.size + axis.position, _each(axis_name), zero)


def _reduced(reduction: Callable[[Array, Sequence[int]], Array], x: Any, axis_name: Any) -> Array:
    return functools.reduce(
        lambda y, axis: reduction(_all_examples(y, axis), (0,)), _each(axis_name), operand(x)
    )


def psum(x: Any, axis_name: Any) -> Any:
    """Sum each array of a tree over the examples. That of a Python number is a Python number."""

    def total(leaf: Any) -> Any:
        if type(leaf) in (bool, int, float):
            return leaf * axis_size(axis_name)
        y = operand(leaf)
        return _reduced(prim.reduce_sum, cast(y, INT32) if y.dtype.kind == "b" else y, axis_name)

    return tree.map(total, x)


def pmean(x: Any, axis_name: Any) -> Any:
    """Return the mean of each array of a tree over the examples."""
    return tree.map(lambda total: total / axis_size(axis_name), psum(x, axis_name))


def pmax(x: Any, axis_name: Any) -> Any:
    """Return the maximum of each array of a tree over the examples."""
    return tree.map(lambda leaf: _reduced(prim.reduce_max, leaf, axis_name), x)


def pmin(x: Any, axis_name: Any) -> Any:
    """Return the minimum of each array of a tree over the examples."""
    return tree.map(lambda leaf: _reduced(prim.reduce_min, leaf, axis_name), x)


def _joined(rows: Array, axis: int, tiled: bool) -> Array:
    """Stack the rows along `axis`, or if `tiled` concatenate them."""
    axis = checked_axis("A collective", axis, rows.ndim - tiled)
    moved = prim.move_axis(rows, 0, axis)
    before, (count, *after) = moved.shape[:axis], moved.shape[axis:]
    return prim.reshape(moved, (*before, count * after[0], *after[1:])) if tiled else moved


def _shares(x: Array, axis: int, count: int, tiled: bool) -> Array:
    """Undo `_joined`, to a row for each of `count` examples."""
    axis = checked_axis("A collective", axis, x.ndim)
    if x.shape[axis] % count if tiled else x.shape[axis] != count:
        wanted = f"a multiple of {count}" if tiled else count
        raise ShapeError(f"A collective needs {wanted} along axis {axis}, got {x.type}.")
    if tiled:
        x = prim.reshape(x, (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :]))
    return prim.move_axis(x, axis, 0)


def all_gather(x: Any, axis_name: Hashable, *, axis: int = 0, tiled: bool = False) -> Any:
    """Stack each array of a tree from all the examples, or if `tiled` concatenate them."""
    named = _named(axis_name)
    return tree.map(lambda leaf: _joined(_all_examples(operand(leaf), named), axis, tiled), x)


def psum_scatter(
    x: Any, axis_name: Hashable, *, scatter_dimension: int = 0, tiled: bool = False
) -> Any:
    """Return this example's share of the sum, which is cut along `scatter_dimension`."""
    axis, totals = _named(axis_name), psum(x, axis_name)
    return tree.map(lambda y: _own(_shares(y, scatter_dimension, axis.size, tiled), axis), totals)


def all_to_all(
    x: Any, axis_name: Hashable, split_axis: int, concat_axis: int, *, tiled: bool = False
) -> Any:
    """Give each example a share along `split_axis`, and join those that come along another."""
    axis = _named(axis_name)

    def exchanged(leaf: Any) -> Array:
        sent = _all_examples(_shares(operand(leaf), split_axis, axis.size, tiled), axis)
        return _joined(_own(prim.move_axis(sent, 1, 0), axis), concat_axis, tiled)

    return tree.map(exchanged, x)


def pswapaxes(x: Any, axis_name: Hashable, axis: int) -> Any:
    """Swap the named axis with an ordinary one of the same size."""
    return all_to_all(x, axis_name, axis, axis)


def ppermute(x: Any, axis_name: Hashable, perm: Sequence[tuple[int, int]]) -> Any:
    """Send `x` by the pairs `(source, destination)`. An example that is sent none gets zeros."""
    axis, pairs = _named(axis_name), [tuple(pair) for pair in perm]
    for ends in zip(*pairs, strict=True):
        if len(set(ends)) < len(ends) or not set(ends) <= set(range(axis.size)):
            raise ValueError(
                f"ppermute needs distinct sources and distinct destinations below {axis.size}, "
                f"got {pairs!r:.80}."
            )
    sources = np.full(axis.size, axis.size)
    for source, destination in pairs:
        sources[destination] = source
    own = _own(tnp.asarray(sources), axis)
    return tree.map(lambda y: y.at[own].get(mode="fill", fill_value=0), all_gather(x, axis_name))


def pshuffle(x: Any, axis_name: Hashable, perm: Sequence[int]) -> Any:
    """Give example `i` the `x` of example `perm[i]`."""
    if len(perm) != axis_size(axis_name):
        raise ValueError(f"pshuffle needs a source for each example, got {perm!r:.80}.")
    return ppermute(x, axis_name, [(source, place) for place, source in enumerate(perm)])
