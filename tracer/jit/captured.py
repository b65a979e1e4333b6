"""The NumPy arrays that a jitted function reads from outside: hidden inputs, and guards on content.

Any write to such an array is seen in the next call, in one of two ways.

    x @ W          a large `W` becomes a hidden input, which is read in place
    x @ (2 * W)    NumPy's product is a constant of the graph, so each call compares `W` with a copy
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracer import primitives as prim
from tracer.core.array import (
    SMALLEST_LENT_BYTES,
    Concrete,
    Loan,
    Snapshots,
    have_same_bits,
    owner_of,
)
from tracer.core.errors import CALLERS_LINE
from tracer.core.graph import Graph, Node, NumpyArray, Shape, Type, Var
from tracer.core.primitive import Primitive
from tracer.jit.guards import Aspect, Guard, read
from tracer.jit.reachability import ReadArray
from tracer.transforms.staging import Staged

MOST_COMPARED_BYTES = 16 << 20
"""Comparing this much adds about a millisecond to a call. A larger array is only sampled."""


class _View(NamedTuple):
    """An array as a slice, a transpose and a reshape of a row-major block."""

    block: NumpyArray
    steps: list[tuple[Primitive, dict[str, Shape]]]
    """These are those primitives, with their parameters."""


def with_hidden_inputs(
    staged: Staged, snapshots: Snapshots, arrays: Sequence[ReadArray]
) -> tuple[Staged, list[Guard]]:
    """Make each lent snapshot a hidden input or a constant, and guard the arrays accordingly.

    The captures of the result may be NumPy arrays, which each call passes as it does an argument.
    """
    owners = {id(owner_of(x.array)) for x in arrays}
    views: dict[int, _View] = {}
    captures, constants = list(staged.captures), set()
    for position, loan in enumerate(map(snapshots.loan_of, staged.captures)):
        if loan and id(loan.owner()) in owners and (view := _view(loan)):
            views[id(loan.values)] = view
        elif loan:  # Loans that share a copy become one constant.
            captures[position] = Concrete(owner_of(loan.values))
            constants.add(id(captures[position]))
            loan.is_folded = True
    staged = staged._replace(captures=captures).with_constants(lambda x: id(x) in constants)
    folded = {id(loan.owner()) for loan in snapshots.loans.values() if loan.is_folded}
    in_place = {id(snapshots.loans[key].owner()) for key in views} - folded
    # Of two uses of one array, the one that needs the stricter guard comes last.
    distinct = {id(x.array): x for x in sorted(arrays, key=lambda x: x.is_computed_with)}
    guards = [_guard(x, id(owner_of(x.array)) in in_place) for x in distinct.values()]
    if not views:
        return staged, guards
    found = [views.get(id(getattr(x, "value", None))) for x in staged.captures]
    return _reading_in_place(staged, found), guards


def _guard(found: ReadArray, is_read_in_place: bool) -> Guard:
    array = found.array
    is_sampled = is_read_in_place and not found.is_computed_with
    most = SMALLEST_LENT_BYTES if is_sampled else MOST_COMPARED_BYTES
    part = Aspect.BYTES if array.nbytes <= most else Aspect.SAMPLES
    return Guard(array, part, read(array, part), found.spelling, (id(array), Aspect.BYTES), False)


def _view(loan: Loan) -> _View | None:
    """Return how to read the original of a snapshot in place, if a slice and a transpose can."""
    owner, values = loan.owner(), loan.values
    if owner is None or loan.is_folded or not (owner.flags.forc and values.size):
        return None
    memory, width = owner.view(np.ndarray).ravel("A"), values.itemsize
    axes = [axis for axis, size in enumerate(values.shape) if size > 1]
    axes.sort(key=loan.strides.__getitem__, reverse=True)
    # The block has an axis for each of these, and a last one for any gap between elements.
    spans = [memory.nbytes, *[loan.strides[axis] for axis in axes], width]
    steps = list(itertools.pairwise(spans))
    offset = loan.address - memory.ctypes.data
    if memory.dtype != values.dtype or any(step <= 0 or span % step for span, step in steps):
        return None
    block = memory.reshape([span // step for span, step in steps])
    starts = tuple([offset % span // step for span, step in steps])
    sizes = (*[values.shape[axis] for axis in axes], 1)
    order = (*np.argsort(axes).tolist(), len(axes))
    cut = {"starts": starts, "sizes": sizes, "steps": (1,) * len(sizes)}
    part = prim.slice_p.evaluate(block, **cut)
    if part.shape != sizes:
        return None
    if not have_same_bits(part.transpose(order).reshape(values.shape), values):
        return None  # The function has written to the array since it used it.
    moves = [(prim.transpose_p, {"permutation": order}), (prim.reshape_p, {"shape": values.shape})]
    return _View(block, [(prim.slice_p, cut), *moves])


def _reading_in_place(staged: Staged, views: Sequence[_View | None]) -> Staged:
    """Return the program with a view of a block in place of each capture that has one."""
    graph, first = staged.graph, len(staged.graph.inputs) - len(views)
    inputs, captures, nodes = list(graph.inputs[:first]), [], []
    blocks: dict[tuple[int, Type], Var] = {}
    for var, capture, view in zip(graph.inputs[first:], staged.captures, views, strict=True):
        if view is None:
            inputs.append(var)
            captures.append(capture)
            continue
        type = Type(view.block.shape, view.block.dtype)
        if (key := (view.block.ctypes.data, type)) not in blocks:
            inputs.append(blocks.setdefault(key, Var(type)))
            captures.append(view.block)
        value = blocks[key]
        for primitive, params in view.steps:
            is_last = primitive is prim.reshape_p
            result = var if is_last else Var(primitive.infer(value.type, **params))
            nodes.append(Node(primitive, (value,), (result,), params, CALLERS_LINE))
            value = result
    graph = Graph(inputs, [*nodes, *graph.nodes], graph.outputs)
    return staged._replace(graph=graph, captures=captures)
