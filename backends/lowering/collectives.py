"""Lowering of collectives: the operands of each dtype are packed into one message.

a, b = all_sum((x, y))      m[:3] = x; m[3:] = y; exchange m; a is m[:3], and b is m[3:]
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from tracer.core.dtypes import INT64
from tracer.core.graph import Node, Shape, Type

from ..loop_ir.expressions import Buffer, Index
from ..loop_ir.messages import Exchange, Failure, Message, Parcel, parcels
from ..loop_ir.steps import WORLD, Callback, HostCall
from .elements import Home
from .views import Indices, merged

if TYPE_CHECKING:
    from .lower import Lowering


def lower_collective(lowering: Lowering, node: Node) -> None:
    types = tuple(var.type for var in node.inputs)
    is_native = lowering.program.native_caller is not None
    for parcel in parcels(types, node.params["call"], again=not node.primitive.has_effects):
        if is_native and len(parcel.starts) == 1:  # One array is a message as it lies.
            (position,) = parcel.starts
            source = lowering.memory_of(node.inputs[position])
            target = lowering.new_home(node.outputs[position]).buffer
        else:
            source, target = _packed(lowering, node, parcel)
        _send(lowering, parcel.message, source, target, is_native)
    for var in node.outputs:
        if not var.type.size:
            lowering.new_home(var)


def _packed(lowering: Lowering, node: Node, parcel: Parcel) -> tuple[Buffer, Buffer]:
    """Write operands into one message, and return the buffers to send and to receive."""
    message = parcel.message
    source = target = Buffer((message.count,), message.dtype)
    if message.kind == "gather":
        target = Buffer((node.params["call"].ranks, message.count), message.dtype)
    for position, start in parcel.starts.items():
        operand = node.inputs[position]
        locate = partial(_place, operand.type.shape, start)
        lowering.write(operand, Home(source, locate))
        lowering.sources[node.outputs[position]] = Home(target, locate)
    return source, target


def _place(shape: Shape, start: int, indices: Indices) -> Indices:
    """Locate an element in a message. An index of the rank that sent it stays in front."""
    front = len(indices) - len(shape)
    within = merged(indices[front:], shape, range(len(shape)))
    return *indices[:front], Index.sum([(within, 1)], start)


def _send(
    lowering: Lowering, message: Message, source: Buffer, target: Buffer, is_native: bool
) -> None:
    arrays, callbacks = [source, target], lowering.program.callbacks
    for buffer in arrays:
        buffer.order = tuple(range(len(buffer.shape)))
    step = partial(Exchange, message=message) if is_native else HostCall
    lowering.steps.append(
        step(operands=[source], results=[target, WORLD], number=len(callbacks), arrays=arrays)
    )
    if is_native:
        callbacks.append(Callback(Failure(message.description), [Type((), INT64)], []))
    else:
        given, made = (Type(buffer.shape, buffer.dtype) for buffer in arrays)
        callbacks.append(Callback(message, [given], [made]))
