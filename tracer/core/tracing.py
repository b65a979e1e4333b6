"""Recording operations into a graph, and replaying a graph.

There is one kind of traced value. While a trace is open on a thread, every operation on that
thread is recorded in it; otherwise operations run at once: with NumPy, or on the GPU that their
operands are on.
"""

from __future__ import annotations

import functools
import gc
import operator
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from tracer.core import devices, dtypes
from tracer.core import graph as limits
from tracer.core.array import Array, Committed, Concrete, Snapshots, Stored
from tracer.core.context import OPEN_TRACES, context, current_location
from tracer.core.errors import (
    ConcretizationError,
    DTypeError,
    EscapedTracerError,
    describe_location,
    leading_to,
    naming_the_call,
    show_integer,
    user_location,
)
from tracer.core.graph import Graph, Node, NumpyArray, Shape, Type, Var, last_uses, live_nodes
from tracer.core.primitive import Kind, Primitive

constant = Primitive(
    "constant",
    kind=Kind.GENERATOR,
    infer=lambda value: Type(value.shape, value.dtype),
    evaluate=lambda value: value,
)


def current_trace() -> Trace | None:
    return context.trace


@contextmanager
def resumed(trace: Trace | None) -> Iterator[None]:
    """Run user code as if `trace` were the innermost one, even if it has ended; or under none."""
    reopened, ancestor = [], trace
    while ancestor is not None:
        reopened.append(ancestor)
        ancestor = ancestor.parent
    OPEN_TRACES.extend(reopened)
    interrupted, context.trace = context.trace, trace
    try:
        yield
    finally:
        context.trace = interrupted
        for ancestor in reopened:
            OPEN_TRACES.remove(ancestor)


class Tracer(Array):
    """The stand-in for a variable of an open trace."""

    # Not `trace` and `var`, which would hide the array methods of those names.
    __slots__ = ("dtype", "owner", "shape", "type", "variable")

    type: Type
    shape: Shape
    dtype: dtypes.DType

    def __init__(self, trace: Trace, var: Var, weak: bool = False) -> None:
        self.owner = trace
        self.variable = var
        self.weak = weak
        self.shape, self.dtype = self.type = var.type

    @property
    def device(self) -> None:
        """Return None, since its program may run on any. As `device=`, that asks for no other."""

    def with_weak(self, weak: bool) -> Array:
        return self if weak == self.weak else Tracer(self.owner, self.variable, weak)

    def known_value(self, use: str, *, keeps_gradient: bool = False) -> NumpyArray:
        if self.owner not in OPEN_TRACES:
            raise self.escaped()
        return self.owner.evaluate(self.variable, use, keeps_gradient)

    __array__ = naming_the_call()(Array.__array__)
    __float__ = naming_the_call()(Array.__float__)

    def escaped(self) -> EscapedTracerError:
        node = self.owner.producers.get(self.variable)
        place = describe_location(node.location if node else self.owner.location)
        return EscapedTracerError(
            f"A traced {self.type}, made at {place} under `{self.owner.transform}`, was used "
            "outside that transform or on another thread.\n"
            "Return it from the function instead of storing it in a global, list or attribute."
        )

    def __repr__(self) -> str:
        return f"Traced<{self.type}>"


class Trace:
    """A graph under construction: `with Trace("jit") as trace:` opens it on this thread.

    Values of enclosing traces that it uses become further inputs, listed in `captures`. An
    operation that repeats an earlier one is not recorded again, so equal values share a variable.
    """

    captures_stored = False
    """Whether placed arrays and lent snapshots are captured too, instead of being constants."""
    has_augmented_assignment = False
    """Whether the user's code has used `+=` or its like, whose meaning depends on the operand."""

    def __init__(self, transform: str) -> None:
        self.transform = transform
        self.location = user_location()
        self.parent = context.trace
        self.inputs: list[Var] = []
        self.nodes: list[Node] = []
        self.producers: dict[Var, Node] = {}
        self.captures: dict[Var, Array] = {}
        self._captured: dict[Hashable, Var] = {}
        self._recorded: dict[Hashable, tuple[Var, ...]] = {}
        self.numbers: dict[tuple[float, Type], Var] = {}
        """The arrays that Python's numbers have been made into."""
        self.snapshots: Snapshots = self.parent.snapshots if self.parent else Snapshots()
        self._operations = 0
        self._pauses_collection = False

    def __enter__(self) -> Self:
        OPEN_TRACES.append(self)
        context.trace = self
        # A graph has many objects and no garbage. Searching it for cycles again and again as it
        # grows would double the time that a long program takes to trace.
        self._pauses_collection = gc.isenabled()
        if self._pauses_collection:
            gc.disable()
        return self

    def __exit__(self, *error: object) -> None:
        context.trace = self.parent
        OPEN_TRACES.remove(self)
        self.resume_collection()
        if self.parent and self.has_augmented_assignment:
            self.parent.has_augmented_assignment = True

    def resume_collection(self) -> None:
        if self._pauses_collection:
            self._pauses_collection = False
            gc.enable()

    def new_input(self, type: Type, name: str | None = None, weak: bool = False) -> Tracer:
        self.inputs.append(var := Var(type, name))
        return Tracer(self, var, weak)

    def finish(self, outputs: Sequence[Array]) -> Graph:
        """Return the graph, whose inputs are the declared ones and then the captures in use."""
        variables = [self.variable_of(output) for output in outputs]
        nodes = live_nodes(self.nodes, variables)
        if self.captures:
            used = {var for node in nodes for var in node.inputs}.union(variables)
            self.captures = {var: outer for var, outer in self.captures.items() if var in used}
        return Graph([*self.inputs, *self.captures], nodes, variables)

    def record(
        self, primitive: Primitive, inputs: tuple[Var, ...], params: dict[str, Any]
    ) -> tuple[Var, ...]:
        """Add a node and return its outputs, or those of an equal earlier node (CSE)."""
        if primitive is constant:
            key = constant_key(params["value"])
        else:
            key = (primitive, inputs, *params.items()) if params else (primitive, inputs)
        earlier = self._recorded.get(key)
        if earlier is not None:
            return earlier
        if primitive.multiple_results:
            types = _checked_types(primitive, [var.type for var in inputs], params)
            outputs = tuple(map(Var, types))
            node = Node(primitive, inputs, outputs, params, current_location())
            self.producers.update(dict.fromkeys(outputs, node))
            self._operations += node.operations
            has_effects = node.has_effects
        else:
            if primitive is constant:
                type = constant.infer(params["value"])
            elif not params and len(inputs) == 2:  # Half of all nodes, and twice as quick so.
                type = _result_type(primitive, inputs[0].type, inputs[1].type)
            else:
                type = _result_type(primitive, *[var.type for var in inputs], **params)
            outputs = (Var(type),)
            node = Node(primitive, inputs, outputs, params, current_location())
            self.producers[outputs[0]] = node
            self._operations += 1
            has_effects = primitive.has_effects
        if self._operations > limits.MOST_OPERATIONS:
            raise limits.too_many_operations(self.transform, self._operations)
        self.nodes.append(node)
        if not has_effects:
            self._recorded[key] = outputs
        return outputs

    def variable_of(self, array: Array) -> Var:
        if isinstance(array, Tracer):
            return array.variable if array.owner is self else self._capture(array)
        if self.captures_stored and (array.placement or self.snapshots.loan_of(array)):
            return self._capture(array)
        return self.record(constant, (), {"value": array.known_value("a constant")})[0]

    def _capture(self, outer: Array) -> Var:
        key = capture_key(outer)
        if key not in self._captured:
            ancestor = self.parent
            while isinstance(outer, Tracer) and ancestor is not outer.owner:
                if ancestor is None:
                    raise outer.escaped()
                ancestor = ancestor.parent
            self._captured[key] = var = Var(outer.type)
            self.captures[var] = outer.new_handle(outer.weak)
        return self._captured[key]

    def evaluate(self, var: Var, use: str, keeps_gradient: bool) -> NumpyArray:
        """Return the value of `var`, if it is known. Traces of the user's code override this."""
        use = use.splitlines()[0]
        raise ConcretizationError(f"{use} needs a value that `{self.transform}` does not know.")


def _checked_types(
    primitive: Primitive, operands: Sequence[Type], params: dict[str, Any]
) -> Sequence[Type]:
    types = primitive.result_types(operands, params)
    for type in types:
        limits.check_shape(primitive.name, type.shape)
    return types


@functools.lru_cache(4096)
def _result_type(primitive: Primitive, /, *operands: Type, **params: Any) -> Type:
    """Return the type of a primitive's one result. Its parameters must hold no graph."""
    ((shape, dtype),) = _checked_types(primitive, operands, params)
    # Later operands need only be equal to these, so nothing peculiar to these may stay.
    return Type(tuple(map(operator.index, shape)), dtypes.canonical(dtype))


def _resume_collection_in_child() -> None:
    """Resume the collector after a fork, since the thread that paused it may be gone."""
    for trace in filter(None, OPEN_TRACES):
        trace.resume_collection()


os.register_at_fork(after_in_child=_resume_collection_in_child)


def capture_key(array: Array) -> Hashable:
    """Return what the handles of one traced value, or of one placed array, have in common."""
    if isinstance(array, Tracer):
        return array.variable
    assert isinstance(array, Stored)
    return id(array.value)


def constant_key(value: NumpyArray) -> Hashable:
    # Bytes keep 0.0 and -0.0 apart. The node keeps a larger array, and so its id, alive.
    return value.dtype, value.shape, value.tobytes() if value.size <= 4096 else id(value)


def origin(array: Array) -> Array:
    """Return the array as the trace that made it knows it, before any other captured it."""
    while isinstance(array, Tracer) and array.variable in array.owner.captures:
        array = array.owner.captures[array.variable]
    return array


def producer(array: Array) -> tuple[Node, list[Array]] | None:
    """Return the node that made a traced array, and its operands. Inputs have none."""
    array = origin(array)
    if not isinstance(array, Tracer) or (node := array.owner.producers.get(array.variable)) is None:
        return None
    return node, [Tracer(array.owner, var) for var in node.inputs]


def same(a: Array, b: Array) -> bool:
    """Return whether two handles are known to stand for one value."""
    a, b = origin(a), origin(b)
    return a.variable is b.variable if isinstance(a, Tracer) and isinstance(b, Tracer) else a is b


def apply(primitive: Primitive, operands: Sequence[Array], params: dict[str, Any]) -> list[Array]:
    """Record `primitive` in the open trace, or evaluate it if there is none."""
    trace = context.trace
    if trace is not None:
        inputs = tuple(map(trace.variable_of, operands))
        return [Tracer(trace, var) for var in trace.record(primitive, inputs, params)]
    values = [operand.value for operand in operands if type(operand) is Concrete]
    if len(values) < len(operands) or primitive.evaluates_arrays:
        return _evaluate_placed(primitive, operands, params)
    return _evaluate(primitive, values, params, Concrete)


def _evaluate(
    primitive: Primitive, values: list[NumpyArray], params: dict[str, Any], kind: type[Concrete]
) -> list[Array]:
    primitive.infer(*[Type(value.shape, value.dtype) for value in values], **params)
    results = primitive.as_results(primitive.evaluate(*values, **params))
    return [kind(np.asarray(value)) for value in results]


def _evaluate_placed(
    primitive: Primitive, operands: Sequence[Array], params: dict[str, Any]
) -> list[Array]:
    require_untraced(operands)
    if primitive.evaluates_arrays:
        primitive.infer(*[x.type for x in operands], **params)
        return list(primitive.as_results(primitive.evaluate(*operands, **params)))
    device = devices.common_device(
        primitive.name, [x.placement for x in operands], describing(operands)
    )
    if device is None or device.platform == "cpu":
        return _evaluate(primitive, list(map(concrete_value, operands)), params, Committed)
    results: list[Array] = devices.backend("gpu").apply(device, primitive, operands, params)
    return results


def describing(operands: Sequence[Array]) -> Callable[[int], str]:
    """Return a function that gives the words for an operand that has no name, by its position."""
    return lambda position: f"operand {position} ({operands[position].type})"


def require_untraced(arrays: Sequence[Array]) -> None:
    """Raise if a traced value is among arrays that are used outside any trace."""
    for array in arrays:
        if isinstance(array, Tracer):
            raise array.escaped()


def bind(primitive: Primitive, *operands: Array, **params: Any) -> Array:
    """Apply a primitive with one result, which is weak if all operands of its dtype are."""
    if (trace := context.trace) is None:
        (result,) = apply(primitive, operands, params)
    else:
        (var,) = trace.record(primitive, tuple(map(trace.variable_of, operands)), params)
        result = Tracer(trace, var)
    dtype = result.dtype
    for operand in operands:
        if operand.dtype == dtype:
            result.weak = operand.weak
            if not operand.weak:
                break
    return result


def concrete_value(array: Array) -> NumpyArray:
    """Return the values of an array that is used outside any trace."""
    if isinstance(array, Tracer):
        raise array.escaped()
    return array.known_value("an operation")


def apply_node(node: Node, operands: list[Any]) -> Sequence[Any]:
    return apply(node.primitive, operands, node.params)


def replay(
    graph: Graph,
    inputs: Sequence[Any],
    step: Callable[[Node, list[Any]], Sequence[Any]] = apply_node,
) -> list[Any]:
    """Run `graph` on `inputs`, into the open trace or at once.

    A transform passes its own `step`, and with it whatever values it carries for a variable.
    """
    values = dict(zip(graph.inputs, inputs, strict=True))
    # Traced values hold no memory that is worth letting go of early.
    dying = {} if context.trace else graph.derive("last uses", lambda: last_uses(graph))
    value_of = values.__getitem__
    outer_location = context.location
    try:
        # Branches that `where` discards are computed too, so warnings would be noise.
        with np.errstate(all="ignore"):
            for node in graph.nodes:
                context.location = node.location
                results = step(node, list(map(value_of, node.inputs)))
                if len(node.outputs) == 1:
                    (values[node.outputs[0]],) = results
                else:
                    values.update(zip(node.outputs, results, strict=True))
                for var in dying.get(node, ()):
                    del values[var]
    except Exception as error:
        leading_to(node.location, error)
        raise
    finally:
        context.location = outer_location
    return [values[var] for var in graph.outputs]


def build_graph(function: Callable[..., Sequence[Array]], types: Sequence[Type]) -> Graph:
    """Return the graph of a function of ours from arrays to arrays, which captures nothing."""
    with Trace(function.__name__) as trace:
        graph = trace.finish(function(*[trace.new_input(type) for type in types]))
    assert not trace.captures
    return graph


_ADVICE: dict[type, str] = {
    type(None): "Check for a function that lacks a `return`.",
    dict: "To work on each of its arrays, use `tracer.tree.map`.",
    Iterator: "Collect its items in a list.",
}


def _require_plain_semantics(value: NumpyArray) -> None:
    """Refuse the subclasses of `ndarray` whose operators mean something else."""
    if isinstance(value, np.ma.MaskedArray):
        raise DTypeError(
            "Expected a plain array, got a masked one, whose mask would be lost.\n"
            "Pass `.filled(...)`, and the mask as an array of its own."
        )
    if isinstance(value, np.matrix):
        raise DTypeError(
            "Expected a plain array, got an `np.matrix`, whose `*` and `**` would become "
            "elementwise.\nConvert it with `np.asarray`, and write `@` for a matrix product."
        )


def to_array(value: Any, *, borrow: bool = False) -> Array:
    """Return an `Array` from an array or scalar of Python's, NumPy's or ours.

    A NumPy array is copied. With `borrow` it is not, outside a trace: the caller then promises
    that no result aliases it. Another library's GPU array is always copied.
    """
    if isinstance(value, Array):
        return value
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray:
            _require_plain_semantics(value)
        dtype = dtypes.canonical(value.dtype)
        trace = context.trace
        if trace is not None:
            return Concrete(trace.snapshots.take(np.asarray(value), dtype))
        if borrow and type(value) is np.ndarray and value.dtype == dtype:
            # Not the array itself, which a GPU would know again, and take to be unchanged.
            return Concrete(value.view() if value.dtype is dtype else value.view(dtype))
        return Concrete(np.array(value, dtype=dtype, copy=None if borrow else True))
    if isinstance(value, float):  # which includes np.float64
        return Concrete(np.array(value, dtypes.FLOAT64), weak=True)
    if isinstance(value, complex):  # and this np.complex128
        return Concrete(np.array(value, dtypes.COMPLEX128), weak=True)
    if isinstance(value, bool | np.number | np.bool_):
        return Concrete(np.array(value, dtypes.canonical(type(value))))
    if isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            raise OverflowError(
                f"Expected an integer that fits 64 bits, got {show_integer(value)}.\n"
                "Write it as a float."
            )
        return Concrete(np.array(value, dtypes.INT64 if value < 2**63 else dtypes.UINT64), True)
    if devices.is_foreign_gpu_array(value):
        imported: Array = devices.backend("gpu").import_array(value)
        return imported
    advice = next((text for kind, text in _ADVICE.items() if isinstance(value, kind)), "")
    fault = f"Expected an array or a number, got {type(value).__name__}: {value!r:.60}."
    raise TypeError(f"{fault}\n{advice}".rstrip())
