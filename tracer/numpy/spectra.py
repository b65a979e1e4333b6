"""Sums of one function over all eigenvalues or singular values, such as `sum(eigvalsh(a) ** 2)`.

Such a sum is smooth where values repeat, although neither they nor their vectors are, so the chain
rule cannot find its Hessian there. It gets a rule of its own, after Daleckii and Krein, in which a
divided difference of the function's slopes becomes its curvature as two values meet.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.autodiff.api import jvp
from tracer.autodiff.custom import custom_jvp
from tracer.core.array import Array
from tracer.core.graph import Graph, Type
from tracer.core.primitive import Primitive
from tracer.core.tracing import Tracer, apply, build_graph, replay, resumed
from tracer.primitives import factorisations
from tracer.primitives.solving import adjoint, as_column, as_row, identity, product, symmetric
from tracer.transforms.rewriting import DeepTerm

# How many operations a summand may have. It bounds the work done for every traced sum.
_MOST_OPERATIONS = 24
_GRAPHS_KEPT = 32
_SPECTRAL = ("eigh", "svd")


@dataclass(frozen=True)
class Summand:
    """An elementwise function of the values, and of parameters that all of a matrix's values share.

    It applies a `primitive` to its `operands`, or else is the argument at `position`.
    """

    position: int = 0
    primitive: Primitive | None = None
    params: tuple[tuple[str, Any], ...] = ()
    operands: tuple["Summand", ...] = ()

    def __call__(self, values: Array, parameters: Sequence[Array]) -> Array:
        if self.primitive is None:
            return (values, *parameters)[self.position]
        operands = [operand(values, parameters) for operand in self.operands]
        return apply(self.primitive, operands, dict(self.params))[0]


class _Matcher:
    """Recognises an elementwise function of the values of one decomposition."""

    def __init__(self) -> None:
        self.values: DeepTerm | None = None
        self.parameters: list[DeepTerm] = []
        self.operations = 0

    def summand(self, x: DeepTerm) -> Summand | None:
        if _is_shared(x):
            self.parameters.append(x)
            return Summand(len(self.parameters))
        if x.views or (node := x.node) is None:
            return None
        if node.primitive.name in _SPECTRAL and x.source is node.outputs[0]:
            self.values = x if self.values is None else self.values
            return Summand() if x.matches(self.values) else None
        self.operations += 1
        if not isinstance(node.primitive, prim.Elementwise) or self.operations > _MOST_OPERATIONS:
            return None
        operands = []
        for operand in x.operands:
            if (found := self.summand(operand)) is None:
                return None
            operands.append(found)
        return Summand(0, node.primitive, tuple(node.params.items()), tuple(operands))


def _is_shared(x: DeepTerm) -> bool:
    """Return whether `x` is a broadcast that is the same all along its last axis."""
    if not x.views or (node := x.views[-1].node).primitive is not prim.broadcast_p:
        return False
    last_axis = len(node.params["shape"]) - 1
    return last_axis not in node.params["axes"] or node.inputs[0].type.shape[-1] == 1


def sum_over_spectrum(x: Array) -> Array | None:
    """Return the sum over the last axis, if `x` is a traced function of a matrix's values."""
    if (
        factorisations.IN_USE.isdisjoint(_SPECTRAL)
        or not isinstance(x, Tracer)
        or x.dtype.kind != "f"
    ):
        return None
    term, matcher = DeepTerm(x.owner, x.variable), _Matcher()
    # A sum of exponentials stays in sight of the rewrites that keep it from overflowing.
    summand = None if term.primitive is prim.exp else matcher.summand(term)
    if summand is None or (values := matcher.values) is None:
        return None
    operands = [values.operands[0], values, *matcher.parameters]
    singular = values.primitive is factorisations.svd_p
    graph = _graph_of(summand, singular, tuple(y.type for y in operands))
    total: Array = replay(graph, operands)[0]
    return total.with_weak(x.weak)


@functools.lru_cache(_GRAPHS_KEPT)
def _graph_of(summand: Summand, singular: bool, types: tuple[Type, ...]) -> Graph:
    """Trace the sum with its rules once, since that takes far longer than a small eager call."""
    with resumed(None):  # The rules would keep the caller's trace alive.
        return build_graph(lambda a, w, *rest: [_total(summand, singular, a, w, rest)], types)


def _decomposed(singular: bool, a: Array) -> tuple[Array, Array, Array]:
    """Return the values, and the left and the right vectors as columns."""
    if singular:
        values, u, vh = factorisations.svd(a, vectors=True)
        return values, u, adjoint(vh)
    values, v = factorisations.eigh(a, vectors=True)
    return values, v, v


def _as_read(singular: bool, change: Array) -> Array:
    return change if singular else symmetric(change)


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _paired(singular: bool, a: Array, values: Array) -> Array:
    """Return the `values` of `a`, with derivatives that are right in a sum even at a tie."""
    return values


@_paired.defjvp
def _paired_jvp(singular: bool, primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
    _, u, v = _decomposed(singular, primals[0])
    moved = product(_as_read(singular, tangents[0]), v)
    return _paired(singular, *primals), prim.reduce_sum(
        prim.real(prim.conj(u) * moved), (u.ndim - 2,)
    )


@functools.partial(custom_jvp, nondiff_argnums=(0, 1))
def _total(summand: Summand, singular: bool, a: Array, values: Array, parameters: Any) -> Array:
    return prim.reduce_sum(summand(values, parameters), (values.ndim - 1,))


@_total.defjvp
def _total_jvp(
    summand: Summand, singular: bool, primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Array, Array]:
    a, _, parameters = primals
    values = _paired(singular, a, _decomposed(singular, a)[0])

    def derivative(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda x: jvp(function, (x,), (prim.full(x.shape, 1, x.dtype),))[1]

    slope = derivative(lambda x: prim.convert(summand(x, parameters), x.dtype))
    gradient = _gradient(singular, a, slope(values), derivative(slope)(values))
    shares = prim.real(prim.conj(gradient) * _as_read(singular, tangents[0]))
    by_matrix = prim.reduce_sum(shares, (a.ndim - 2, a.ndim - 1))
    by_parameters = jvp(lambda given: summand(values, given), (parameters,), (tangents[2],))[1]
    change = prim.reduce_sum(by_parameters, (values.ndim - 1,))
    total = _total(summand, singular, a, values, parameters)
    return total, prim.convert(by_matrix, total.dtype) + change


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _gradient(singular: bool, a: Array, slopes: Array, curvatures: Array) -> Array:
    """Return the matrix that has the vectors of `a`, and `slopes` for its values."""
    values, u, v = _decomposed(singular, a)
    if singular:  # A singular value has a corner at zero, unless the summand is flat there.
        is_flat = factorisations.is_negligible(slopes, slopes)
        slopes = prim.select((values <= factorisations.noise(values)) & ~is_flat, math.nan, slopes)
    return product(u * as_row(slopes), adjoint(v))


@_gradient.defjvp
def _gradient_jvp(singular: bool, primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
    (a, slopes, curvatures), change = primals, _as_read(singular, tangents[0])
    raw, u, v = _decomposed(singular, a)
    values, gradient = _paired(singular, a, raw), _gradient(singular, *primals)
    row, column, noise = as_row(values), as_column(values), as_column(factorisations.noise(values))
    limits = (as_row(curvatures) + as_column(curvatures)) / 2
    # Within this gap, the curvature is more accurate than a difference of slopes.
    near = noise + (abs(row) + abs(column)) * float(np.finfo(a.dtype).eps) ** 0.5

    def quotient(rise: Array, run: Array, least: Array, limit: Array) -> Array:
        is_close = abs(run) <= least
        return prim.select(is_close, limit, rise / prim.select(is_close, 1, run))

    inner = product(adjoint(u), change, v)
    core = inner * quotient(as_row(slopes) - as_column(slopes), row - column, near, limits)
    if singular:
        apart = quotient(as_row(slopes) + as_column(slopes), row + column, noise, limits)
        core = (core + adjoint(core) + (inner - adjoint(inner)) * apart) / 2
    is_diagonal = prim.equal(identity(inner.type), 1)
    own = prim.select(is_diagonal, as_row(tangents[1]), prim.real(core))
    core = prim.make_complex(own, prim.imag(core)) if a.dtype.kind == "c" else own
    total = product(u, core, adjoint(v))
    if a.shape[-2] != a.shape[-1]:  # The vectors of the longer side also leave their span.
        ratios = quotient(as_row(slopes), row, noise, as_row(curvatures))
        if a.shape[-2] > a.shape[-1]:
            total += product((product(change, v) - product(u, inner)) * ratios, adjoint(v))
        else:
            total += product(u * ratios, product(adjoint(u), change) - product(inner, adjoint(v)))
    # Where the gradient does not exist, neither does its derivative.
    return gradient, total * prim.select(gradient == gradient, prim.full((), 1, a.dtype), math.nan)
