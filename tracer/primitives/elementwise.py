"""What elementwise primitives share, and the linear ones in which derivatives are written."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array, Concrete
from tracer.core.context import OPEN_TRACES
from tracer.core.dtypes import BOOL, DType, canonical, is_inexact
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import Shape, Type, Var
from tracer.core.primitive import Kind, Primitive, Rule
from tracer.core.tracing import Trace, Tracer, bind, current_trace, to_array
from tracer.primitives.fast_path import at_once
from tracer.primitives.literals import is_finite, literal
from tracer.primitives.type_rules import (
    ANY,
    BITS,
    INEXACT,
    NUMBERS,
    REALS,
    common_dtype,
    describe,
)
from tracer.primitives.views import broadcast, broadcast_to, with_batch_axis

if TYPE_CHECKING:
    from tracer.primitives.cotangent import Cotangent

Operand: TypeAlias = Array | complex


class Elementwise(Primitive):
    """A primitive whose operands and result have one shape. Calling it broadcasts them.

    `tangents` holds, for each operand, a function `(tangent, *operands, result)` that gives its
    share of the result's tangent. Without them the derivative is zero.
    """

    def __init__(
        self,
        name: str,
        evaluate: Rule,
        kinds: str,
        *tangents: Rule,
        transpose: Rule | None = None,
        compares: bool = False,
    ) -> None:
        super().__init__(
            name, self._infer, evaluate, self._jvp, self._batch, transpose, kind=Kind.ELEMENTWISE
        )
        self.kinds = kinds
        self.tangents = tangents
        self.compares = compares
        self._call = self._gate()(self._bind)

    def __call__(self, *operands: Operand, **params: Any) -> Array:
        if not OPEN_TRACES or (trace := current_trace()) is None:
            return self._call(*operands, **params)
        # The trace's own floats of one type, most of all operands, need no broadcast or capture.
        inputs: list[Any] = []
        common, weak, has_numbers = None, not self.compares, False
        for x in operands:
            if isinstance(x, Tracer) and x.owner is trace and (common is None or x.type == common):
                common, weak = x.type, weak and x.weak
                inputs.append(x.variable)
            elif type(x) is float or type(x) is int:
                inputs.append(x)
                has_numbers = True
            else:
                return self._bind(*operands, **params)
        if common is None or common[1].kind != "f":
            return self._bind(*operands, **params)
        if has_numbers:
            for position, x in enumerate(inputs):
                if type(x) is not Var:
                    inputs[position] = trace.numbers.get((x, common)) or _filled(trace, x, common)
        return Tracer(trace, trace.record(self, tuple(inputs), params)[0], weak)

    def _gate(self) -> at_once:
        return at_once(self.evaluate, kinds=self.kinds, keeps_weak=True)

    def _bind(self, *operands: Operand, **params: Any) -> Array:
        return bind(self, *_broadcast_operands(self.name, _as_arrays(operands)), **params)

    def _infer(self, *operands: Type, **params: Any) -> Type:
        dtype = common_dtype(self.name, operands, self.kinds)
        return Type(_common_shape(self.name, operands), BOOL if self.compares else dtype)

    def _jvp(
        self, primals: Sequence[Array], tangents: Sequence[Array | None], **params: Any
    ) -> tuple[Array, Array | None]:
        result = bind(self, *primals, **params)
        shares = [
            rule(tangent, *primals, result, **params)
            for rule, tangent in zip(self.tangents, tangents, strict=False)
            if tangent is not None
        ]
        return result, sum_tangents(shares)

    def _batch(self, operands: Sequence[Array], batched: Sequence[bool], **params: Any) -> Array:
        return bind(self, *with_batch_axis(operands, batched), **params)


def _filled(trace: Trace, number: float, type: Type) -> Var:
    var = trace.variable_of(broadcast(Concrete(np.array(number, type.dtype)), type.shape, ()))
    if number:  # The two zeros would be one key.
        trace.numbers[number, type] = var
    return var


def sum_tangents(shares: Sequence[Array | None]) -> Array | None:
    nonzero = [share for share in shares if share is not None]
    return functools.reduce(add, nonzero) if nonzero else None


def _as_arrays(operands: Sequence[Operand]) -> list[Array]:
    """Return the operands as arrays. A Python number takes the dtype of the array beside it."""
    for like in operands:
        if isinstance(like, Array):
            break
    else:
        return [to_array(x) for x in operands]
    return [
        x if isinstance(x, Array) else Concrete(np.array(x, like.dtype), like.weak)
        for x in operands
    ]


@functools.lru_cache(maxsize=1024)
def _broadcast_shape(*shapes: Shape) -> Shape | None:
    """Return the common shape, or None. NumPy's stops at 32 axes, and refuses huge sizes."""
    aligned = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    axes = [{*sizes} - {1} or {1} for sizes in aligned]
    return tuple(map(min, axes[::-1])) if max(map(len, axes), default=1) == 1 else None


def _broadcast_operands(name: str, operands: list[Array]) -> list[Array]:
    shape = _broadcast_shape(*[x.shape for x in operands])
    if shape is None:
        raise ShapeError(
            f"{name} needs shapes that broadcast: counted from the last axis, sizes must match or "
            f"be 1. Got {describe([x.type for x in operands])}.\n"
            "Add axes of size 1 to line them up, as in `x[:, None]`."
        )
    return [x if x.shape == shape else broadcast_to(x, shape) for x in operands]


def _common_shape(name: str, operands: Sequence[Type]) -> Shape:
    shape = operands[0].shape
    for operand in operands:
        if operand.shape != shape:
            raise ShapeError(f"{name} needs operands of one shape, got {describe(operands)}.")
    return shape


def _unchanged(tangent: Array, *_: Array) -> Array:
    return tangent


def _transpose_mul(cotangent: Cotangent, operands: Sequence[Any]) -> list[Cotangent | None]:
    linear_first = isinstance(operands[0], Type)
    factor = operands[1] if linear_first else operands[0]
    product = cotangent.scaled(lambda y: mul(y, factor), keeps_zeros=is_finite(factor))
    return [product, None] if linear_first else [None, product]


def _transpose_div(cotangent: Cotangent, operands: Sequence[Any]) -> list[Cotangent | None]:
    divisor = operands[1]
    keeps_zeros = abs(literal(divisor) or 0) > 0
    return [cotangent.scaled(lambda y: div(y, divisor), keeps_zeros=keeps_zeros), None]


add: Elementwise = Elementwise(
    "add",
    np.add,
    NUMBERS,
    _unchanged,
    _unchanged,
    transpose=lambda cotangent, operands: [cotangent, cotangent],
)
neg: Elementwise = Elementwise(
    "neg",
    np.negative,
    NUMBERS,
    lambda t, x, y: neg(t),
    transpose=lambda cotangent, operands: [cotangent.scaled(neg, keeps_zeros=True)],
)
sub: Elementwise = Elementwise(
    "sub",
    np.subtract,
    NUMBERS,
    _unchanged,
    lambda t, a, b, y: neg(t),
    transpose=lambda cotangent, operands: [cotangent, cotangent.scaled(neg, keeps_zeros=True)],
)
mul: Elementwise = Elementwise(
    "mul",
    np.multiply,
    NUMBERS,
    lambda t, a, b, y: mul(t, b),
    lambda t, a, b, y: mul(t, a),
    transpose=_transpose_mul,
)
div: Elementwise = Elementwise(
    "div",
    np.divide,
    INEXACT,
    lambda t, a, b, y: div(t, b),
    # In this order the transpose divides first, and so reuses the other share's quotient.
    lambda t, a, b, y: div(mul(t, neg(y)), b),
    transpose=_transpose_div,
)
stop_gradient: Elementwise = Elementwise(
    "stop_gradient",
    lambda x: x,
    ANY,
    # A custom rule's tangents meet it where the rule is batched, and it leaves them as they are.
    transpose=lambda cotangent, operands: [cotangent.scaled(stop_gradient, keeps_zeros=True)],
)
bitwise_not = Elementwise("bitwise_not", np.invert, BITS)


class _Select(Elementwise):
    """`select(condition, on_true, on_false)`, whose first operand has a dtype of its own."""

    def __call__(self, *operands: Operand, **params: Any) -> Array:
        return self._call(*operands)

    def _gate(self) -> at_once:
        return at_once(self.evaluate, 3, ANY, apart=(0, "b"), keeps_weak=True)

    def _bind(self, *operands: Operand, **params: Any) -> Array:
        arrays = [to_array(operands[0]), *_as_arrays(operands[1:])]
        return bind(self, *_broadcast_operands(self.name, arrays))

    def _infer(self, *operands: Type, **params: Any) -> Type:
        if operands[0].dtype != BOOL:
            raise DTypeError(
                f"select needs a boolean condition, got {operands[0].dtype}.\n"
                "Compare it, as in `x != 0`."
            )
        return Type(_common_shape(self.name, operands), common_dtype(self.name, operands[1:], ANY))

    def _jvp(
        self, primals: Sequence[Array], tangents: Sequence[Array | None], **params: Any
    ) -> tuple[Array, Array | None]:
        branches = [0 if tangent is None else tangent for tangent in tangents[1:]]
        return self(*primals), self(primals[0], *branches)


def _transpose_select(cotangent: Cotangent, operands: Sequence[Any]) -> list[Cotangent | None]:
    condition, on_true, on_false = operands
    return [
        None,
        cotangent.where(condition) if isinstance(on_true, Type) else None,
        cotangent.where(bitwise_not(condition)) if isinstance(on_false, Type) else None,
    ]


select = _Select("select", np.where, ANY, transpose=_transpose_select)


class _Cast(Elementwise):
    def __call__(self, x: Any, dtype: Any) -> Array:  # type: ignore[override]
        dtype = canonical(dtype)
        if x.dtype.kind == "c" and dtype.kind != "c":
            if dtype == BOOL:
                return prim.not_equal(x, 0)
            raise DTypeError(
                f"Expected real values to convert to {dtype}, got {x.type}, whose imaginary parts "
                "would be lost.\nTake `.real` or `abs`, or make the other array complex."
            )
        result: Array = x if x.dtype == dtype else bind(self, x, dtype=dtype)
        return result.with_weak(False)

    def _infer(self, *operands: Type, **params: Any) -> Type:
        ((shape, source),) = operands
        target: DType = params["dtype"]
        are_real = source.kind in REALS and target.kind in REALS
        if self is bitcast and (source.itemsize != target.itemsize or not are_real):
            raise DTypeError(f"bitcast needs real numbers of one width, got {source} and {target}.")
        return Type(shape, target)


def _transpose_convert(cotangent: Cotangent, operands: Sequence[Any], dtype: DType) -> list[Any]:
    source = operands[0].dtype

    def back(y: Array) -> Array:
        return convert(y if source.kind == "c" else prim.real(y), source)

    return [cotangent.scaled(back, keeps_zeros=True)]


convert: _Cast = _Cast(
    "convert",
    lambda x, dtype: x.astype(dtype),
    ANY,
    lambda t, x, y, dtype: convert(t, dtype) if is_inexact(dtype) else None,
    transpose=_transpose_convert,
)
bitcast: _Cast = _Cast("bitcast", lambda x, dtype: x.view(dtype), REALS)
