"""Type legalisation: replace each complex value by a pair of real ones, which back ends can take.

    z: c64[n] = mul(x, y)        z.re: f32[n] = x.re * y.re - x.im * y.im
                                 z.im: f32[n] = x.re * y.im + x.im * y.re

It runs after all differentiation. The parts of a temporary lie in separate arrays, which suits
vectors. Only where a value enters or leaves the program are they interleaved, as NumPy has them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.algorithms import fft
from tracer.control_flow import builders
from tracer.core.array import Array, Concrete
from tracer.core.dtypes import COMPLEX64, FLOAT32, UINT32, UINT64, real_of
from tracer.core.graph import Graph, Node, NumpyArray, Type, map_subgraphs
from tracer.core.primitive import REGISTRY, Kind, Primitive
from tracer.core.tracing import apply, apply_node, build_graph, replay
from tracer.passes.complex_maths import FORMULAS, Pair, chosen
from tracer.primitives.indexing import COMBINERS, Places
from tracer.primitives.literals import literal
from tracer.primitives.reductions import unreduce
from tracer.primitives.views import other_axes
from tracer.transforms.rewriting import flattened

Value = Array | Pair


def legalised(graph: Graph) -> Graph:
    """Return a graph of real values alone, whose inputs and outputs have the same bytes."""
    if not _has_complex(flattened(graph)):
        return graph

    def legalise(*inputs: Array) -> list[Array]:
        values = list(map(_unpacked, inputs, graph.input_types))
        return list(map(_packed, replay(flattened(graph), values, _step)))

    types = list(map(packed_type, graph.input_types))
    return graph.derive("legalised", lambda: build_graph(legalise, types))


def _has_complex(graph: Graph) -> bool:
    def find() -> bool:
        return any(var.type.dtype.kind == "c" for var in [*graph.inputs, *graph.producers]) or any(
            map(_has_complex, (inner for node in graph.nodes for inner in node.subgraphs))
        )

    return graph.derive("has complex", find)


# How a complex array lies in memory


def packed_type(type: Type) -> Type:
    """Return a real type of the same bytes. Both parts of a complex64 come in one vector load."""
    if type.dtype.kind != "c":
        return type
    if type.dtype == COMPLEX64:
        return Type(type.shape, UINT64)
    return Type((*type.shape, 2), real_of(type.dtype))


def _unpacked(x: Array, type: Type) -> Value:
    if type.dtype.kind != "c":
        return x
    if type.dtype == COMPLEX64:
        return Pair(x, x >> 32).map(lambda half: prim.bitcast(prim.convert(half, UINT32), FLOAT32))
    return Pair(x[..., 0], x[..., 1])


def _packed(x: Value) -> Array:
    if not isinstance(x, Pair):
        return x
    if x.re.dtype == FLOAT32:
        halves = x.map(lambda part: prim.convert(prim.bitcast(part, UINT32), UINT64))
        return halves.re | (halves.im << 32)
    return prim.concatenate([x.re[..., None], x.im[..., None]], x.re.ndim)


@dataclass(frozen=True, repr=False)
class _OnPacked:
    """This callback hands packed arrays on to a function of complex ones."""

    function: Callable[..., Any]
    options: tuple[tuple[str, Any], ...]
    types: tuple[Type, ...]

    def __call__(self, *values: NumpyArray) -> list[NumpyArray]:
        given = map(viewed, values, self.types)
        results = map(np.asarray, self.function(*given, **dict(self.options)))
        return [viewed(x, packed_type(Type(x.shape, x.dtype))) for x in results]

    def __repr__(self) -> str:
        return repr(self.function)


def viewed(x: NumpyArray, type: Type) -> NumpyArray:
    """Return the bytes of `x` as an array of another type."""
    return np.ravel(x).view(type.dtype).reshape(type.shape)


def _on_host(node: Node, operands: list[Value]) -> list[Value]:
    """Call a user's callback, or have LAPACK factorise, on interleaved arrays."""
    primitive, types = node.primitive, tuple(var.type for var in node.inputs)
    if primitive.kind is Kind.LIBRARY:
        callback = _OnPacked(primitive.evaluate, tuple(node.params.items()), types)
        primitive = REGISTRY["host_call"]
    else:
        callback = _OnPacked(node.params["callback"], (), types)
    results = [var.type for var in node.outputs]
    params = {"callback": callback, "types": tuple(map(packed_type, results))}
    return list(map(_unpacked, apply(primitive, list(map(_packed, operands)), params), results))


# Loops and branches take the parts as two operands.


def _flat(values: Sequence[Value]) -> list[Array]:
    return [part for x in values for part in ((x.re, x.im) if isinstance(x, Pair) else (x,))]


def _paired(parts: Sequence[Array], types: Sequence[Type]) -> list[Value]:
    rest = iter(parts)
    return [Pair(next(rest), next(rest)) if x.dtype.kind == "c" else next(rest) for x in types]


def on_parts(graph: Graph) -> Graph:
    """Return a graph of real values, which takes and gives each complex one as its two parts."""

    def legalise(*parts: Array) -> list[Array]:
        return _flat(replay(graph, _paired(parts, graph.input_types), _step))

    types = [
        Type(shape, real_of(dtype))
        for shape, dtype in graph.input_types
        for _ in range(1 + (dtype.kind == "c"))
    ]
    return build_graph(legalise, types) if _has_complex(graph) else graph


def _control_flow(node: Node, operands: list[Value]) -> list[Value]:
    params, start = map_subgraphs(on_parts, node.params), 0
    for role in "consts", "carries":
        if role in params:
            params[role] = len(_flat(operands[start : start + node.params[role]]))
            start += node.params[role]
    results = apply(node.primitive, _flat(operands), params)
    return _paired(results, [var.type for var in node.outputs])


def _step(node: Node, operands: list[Value]) -> Sequence[Value]:
    primitive = node.primitive
    if primitive.is_control_flow:
        return _control_flow(node, operands)
    if all(var.type.dtype.kind != "c" for var in (*node.inputs, *node.outputs)):
        return apply_node(node, operands)
    if primitive.kind is Kind.LIBRARY or "callback" in node.params:
        return _on_host(node, operands)
    if primitive.multiple_results:  # This is the barrier, which passes on each operand.
        return _paired(apply_node(node, _flat(operands)), [var.type for var in node.outputs])
    if primitive in FORMULAS:
        return [FORMULAS[primitive](*operands, **node.params)]
    return [_RULES.get(primitive.name, _partwise)(primitive, *operands, **node.params)]


def _partwise(primitive: Primitive, *operands: Value, **params: Any) -> Pair:
    """Apply a primitive that is linear over the reals, such as a view or a sum, to each part."""
    re, im = (
        apply(primitive, [getattr(x, part) if isinstance(x, Pair) else x for x in operands], params)
        for part in ("re", "im")
    )
    return Pair(*re, *im)


def _constant(_: Primitive, value: NumpyArray) -> Pair:
    return Pair(Concrete(value.real.copy()), Concrete(value.imag.copy()))


def _convert(_: Primitive, x: Value, dtype: Any) -> Pair:
    pair = x if isinstance(x, Pair) else Pair(x, prim.zeros(x.type))
    return pair.map(lambda part: prim.convert(part, real_of(dtype)))


def _product(primitive: Primitive, x: Pair, y: Pair, **params: Any) -> Pair:
    """Sum four real products, or two if an operand was made of real numbers."""

    def product(a: Array, b: Array) -> Array:
        return apply(primitive, [a, b], params)[0]

    if literal(x.im) == 0:
        return y.map(lambda part: product(x.re, part))
    if literal(y.im) == 0:
        return x.map(lambda part: product(part, y.re))
    re = product(x.re, y.re) - product(x.im, y.im)
    return Pair(re, product(x.re, y.im) + product(x.im, y.re))


def _reduce_prod(_: Primitive, x: Pair, axes: Sequence[int]) -> Pair:
    """Multiply the first half by the second, and so on."""
    shape, count = x.re.shape, math.prod(x.re.shape[axis] for axis in axes)
    kept = other_axes(axes, len(shape))
    rows = (count, *(shape[axis] for axis in kept))
    x = x.map(lambda part: prim.reshape(prim.transpose(part, (*axes, *kept)), rows))
    odd_ones = []
    while count:
        odd_ones += [_rows(x, count - 1)] * (count % 2)
        count //= 2
        x = _rows(x, slice(count)) * _rows(x, slice(count, 2 * count))
    one = x.map(lambda part: prim.reduce_sum(part, (0,))).like(1)
    return functools.reduce(Pair.__mul__, odd_ones) if odd_ones else one


def _rows(x: Pair, index: Any) -> Pair:
    return x.map(lambda part: part[index])


def _extreme(primitive: Any, x: Pair, axes: Sequence[int]) -> Pair:
    """Find the extreme real part, and then the extreme imaginary part among its ties."""
    loser = -math.inf if primitive is prim.reduce_max else math.inf
    x = chosen(x.is_nan, x.like(math.nan, math.nan), x)
    re = primitive(x.re, axes)
    is_tied = (x.re == unreduce(re, x.re.shape, axes)) | x.is_nan
    return Pair(re, primitive(prim.select(is_tied, x.im, loser), axes))


def _combiner(combine: str) -> Callable[..., Any]:
    return Pair.__add__ if combine == "add" else FORMULAS[COMBINERS[combine]]


def _cumulate(primitive: Primitive, x: Pair, *factors: Pair, **params: Any) -> Pair:
    combine, axis, reverse = params["combine"], params["axis"], params["reverse"]
    if (combine == "add" and not factors) or not x.re.size:
        return _partwise(primitive, x, *factors, **params)
    lines = [y.map(lambda part: prim.move_axis(part, axis, 0)) for y in (x, *factors)]

    def step(total: list[Array], row: list[Array]) -> tuple[Any, Any]:
        before = Pair(*total) * Pair(*row[2:]) if factors else Pair(*total)
        after = _flat([_combiner(combine)(before, Pair(*row[:2]))])
        return after, after

    least = -math.inf if combine == "maximum" else math.inf
    start = {"add": (0, 0), "mul": (1, 0)}.get(combine, (least, least))
    first = _flat([_rows(lines[0], 0).like(*start)])
    totals = builders.scan(step, first, _flat(lines), x.re.shape[axis], reverse)[1]
    return Pair(*totals).map(lambda part: prim.move_axis(part, 0, axis))


def _scatter(primitive: Primitive, x: Pair, updates: Pair, *where: Array, **params: Any) -> Pair:
    """Read, combine and write the windows: all at once if they are distinct, or else in turn."""
    combine = params["combine"]
    if combine in (None, "add"):
        return _partwise(primitive, x, updates, *where, **params)

    def updated(x: Pair, updates: Pair, *where: Array) -> Pair:
        places = Places.of([x.re, updates.re, *where], params["axes"], True)
        new = _combiner(combine)(x.map(places.read), updates)
        return Pair(places.write(x.re, new.re), places.write(x.im, new.im))

    def step(state: list[Array], row: list[Array]) -> tuple[list[Array], None]:
        return _flat([updated(Pair(*state), Pair(*row[:2]), *row[2:])]), None

    if params["distinct"]:
        return updated(x, updates, *where)
    count, rank = where[0].size, where[0].ndim
    rows = [prim.reshape(y, (count, *y.shape[rank:])) for y in _flat([updates, *where])]
    return Pair(*builders.scan(step, _flat([x]), rows, count, False)[0])


def _fourier(_: Primitive, x: Value, **params: Any) -> Value:
    parts = fft.of_parts(_flat([x]), **params)
    return Pair(*parts) if len(parts) == 2 else parts[0]


_RULES: dict[str, Callable[..., Value]] = {
    "constant": _constant,
    "iota": lambda _, size, dtype: _convert(_, prim.iota(size, real_of(dtype)), dtype),
    "convert": _convert,
    "dot": _product,
    "convolve": _product,
    "reduce_prod": _reduce_prod,
    "reduce_max": _extreme,
    "reduce_min": _extreme,
    "cumulate": _cumulate,
    "scatter": _scatter,
    "fft": _fourier,
}
"""Any other primitive that takes complex operands treats their parts alike."""
