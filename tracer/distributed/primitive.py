"""`collective`: an operation in which every rank takes part, with all of its rules.

Derivatives are those of the whole job, as one function from all ranks' inputs to all their outputs.
So reverse mode gives each rank the gradient, by its own inputs, of the sum of the ranks' results.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from tracer import primitives as prim
from tracer.autodiff.checkpoint import opaque
from tracer.autodiff.jvp import spread
from tracer.core.array import Array
from tracer.core.dtypes import BOOL
from tracer.core.graph import NumpyArray, Type
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import apply
from tracer.distributed import world
from tracer.primitives.cotangent import Cotangent


class Call(NamedTuple):
    """A collective's one parameter."""

    kind: str
    """It is "sum", "gather" or "broadcast". With no operands, each is a barrier."""
    rank: int
    ranks: int
    root: int
    title: str
    """This says what was called. It and the operands' `names` must be the same on every rank."""
    names: tuple[str, ...]

    def derived(self, word: str, present: Sequence[bool]) -> "Call":
        names = tuple(compress(self.names, present))
        return self._replace(title=f"the {word} of {self.title}", names=names)


def _infer(*operands: Type, call: Call) -> list[Type]:
    front = (call.ranks,) if call.kind == "gather" else ()
    return [Type((*front, *shape), dtype) for shape, dtype in operands]


def as_if_alone(*values: NumpyArray, call: Call) -> list[NumpyArray]:
    """Return results of the right types, which are right if this rank is the only one."""
    return [np.stack([x] * call.ranks) if call.kind == "gather" else x.copy() for x in values]


def _expand(*operands: Array, platform: str, call: Call) -> list[Array] | None:
    if call.ranks > 1:
        return None
    types = _infer(*[x.type for x in operands], call=call)
    return [prim.reshape(x, type.shape) for x, type in zip(operands, types, strict=True)]


def _transpose(
    cotangents: Sequence[Cotangent | None], operands: Sequence[Array | Type], call: Call
) -> list[Cotangent | None]:
    """Sum the ranks' cotangents, whatever the kind: every rank's result uses each operand."""
    present = [bool(x) and isinstance(y, Type) for x, y in zip(cotangents, operands, strict=True)]
    values = [x.applied() for x in compress(cotangents, present) if x]
    summing = call.derived("gradient", present)._replace(kind="sum")

    def own_part(total: Array) -> Cotangent:
        if call.kind == "gather":
            row = prim.slice_axis(total, 0, call.rank, 1)
            return Cotangent(prim.reshape(row, total.shape[1:]))
        if call.kind == "broadcast":
            # Were it known, the other ranks would drop a sum that is repeated, and the root not.
            (is_root,) = opaque([prim.full((), call.rank == call.root, BOOL)])
            return Cotangent(total).where(prim.broadcast_to(is_root, total.shape))
        return Cotangent(total)

    return spread([*map(own_part, apply(collective, values, {"call": summing}))], present)


def _primitive(name: str, repeated: Primitive | None) -> Primitive:
    """Make the collective, or its copy without effects for graphs that are run again."""

    def evaluate(*values: NumpyArray, call: Call) -> Any:
        if call.ranks > 1 and (link := world.open_link()):
            return link.evaluate(values, call, again=repeated is None)
        return as_if_alone(*values, call=call)

    def jvp(
        primals: Sequence[Array], tangents: Sequence[Array | None], call: Call
    ) -> tuple[list[Array], list[Array | None]]:
        results = apply(primitive, primals, {"call": call})
        present = [t is not None for t in tangents]
        params = {"call": call.derived("derivative", present)}
        slopes = apply(primitive, [t for t in tangents if t is not None], params)
        return results, spread(slopes, present)

    def batch(
        operands: Sequence[Array], batched: Sequence[bool], call: Call
    ) -> tuple[list[Array], Sequence[bool]]:
        results = apply(primitive, operands, {"call": call})
        if call.kind == "gather":
            pairs = zip(results, batched, strict=True)
            results = [prim.move_axis(x, 1, 0) if has_axis else x for x, has_axis in pairs]
        return results, batched

    primitive = Primitive(
        name,
        _infer,
        evaluate,
        kind=Kind.EXTERNAL,
        jvp=jvp,
        batch=batch,
        transpose=_transpose,
        expand=_expand,
        multiple_results=True,
        has_effects=repeated is not None,
        repeated=repeated,
    )
    return primitive


collective = _primitive("collective", _primitive("repeated_collective", None))
