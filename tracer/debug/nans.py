"""Finding the operation that made a NaN, by running the graph again with NumPy.

Each NaN is tagged, in its payload bits, with the number of the operation that made it. The tag
follows it through views, loops and branches, and is lost with it where it is masked off.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tracer.control_flow.cond import cond
from tracer.control_flow.scan import scan
from tracer.core import tree
from tracer.core.array import Array, Concrete
from tracer.core.context import setting
from tracer.core.dtypes import is_inexact
from tracer.core.errors import CALLERS_LINE, Location, describe_location, leading_to
from tracer.core.graph import Graph, Node, NumpyArray
from tracer.core.primitive import Kind
from tracer.core.tracing import apply_node, replay
from tracer.distributed.primitive import as_if_alone, collective
from tracer.passes.legalise import on_parts
from tracer.passes.pipeline import simplify
from tracer.primitives import equal, not_equal, parts_of
from tracer.transforms.arguments import Arguments, Function
from tracer.transforms.rewriting import flattened
from tracer.transforms.staging import stage

_GIVEN = 2**22 - 1
"""This tags a NaN that the program did not make. It fills the payload of a float32."""
_MOST_TAGS_TOLD_APART = 8
_UNTRACEABLE = Kind.LIBRARY, Kind.EXTERNAL, Kind.MARKER, Kind.CALL
_ADVICE = "Keep its operands in range, or mask its result off with `where`."
_ADVICE_ON_SLOPES = (
    "A slope may be infinite or undefined where the value is finite. Keep the operand away from "
    "that point, or give the function a rule with `custom_jvp`."
)

Values = list[NumpyArray]


def call_checked(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call `function`. If it returns a NaN that it made, raise an error that names the cause."""
    with np.errstate(invalid="ignore"):
        result = function(*args, **kwargs)
    if not any(map(_has_nan, _arrays(result))):
        return result
    # The arguments become constants, so the function may ask for their values as it did before.
    args, kwargs = tree.map(_given_if_scalar, (args, kwargs))
    staged = stage(Arguments("debug_nans", lambda: _arrays(function(*args, **kwargs)), (), {}))
    inputs = [_tagged(np.asarray(y), _GIVEN) for x in staged.captures for y in parts_of(x)]
    graph = on_parts(flattened(staged.graph))
    for form in flattened, simplify:
        search = _NanSearch()
        outputs = search.run(form(graph), inputs, _Place(CALLERS_LINE, ""))
        if tags := _tags_in(outputs):
            if tags[0] == _GIVEN:
                return result
            raise _nan_error(*search.culprits[tags[0] - 1])
        if any(map(_has_nan, outputs)):  # The function returns `nan` itself.
            return result
    raise FloatingPointError(
        "The compiled function made a NaN that its operations do not make one by one.\n"
        "It rounds and orders sums differently, so look for values near overflow or near the "
        "edge of a function's domain."
    )


def _arrays(values: Any) -> list[Array]:
    return [leaf for leaf in tree.leaves(values) if isinstance(leaf, Array)]


def _has_nan(x: Any) -> bool:
    return bool(is_inexact(x.dtype) and np.isnan(np.asarray(x)).any())


def _has_infinity(values: Values) -> bool:
    return any(np.isinf(x).any() for x in values)


def _given_if_scalar(leaf: Any) -> Any:
    """Tag a scalar NaN argument, which would otherwise pass for a `nan` in the function's code."""
    if isinstance(leaf, float) and leaf != leaf:
        return type(leaf)(_tagged(np.array(leaf), _GIVEN))
    if isinstance(leaf, Array | np.ndarray | np.generic) and not leaf.shape and _has_nan(leaf):
        return Concrete(_tagged(np.asarray(leaf), _GIVEN), getattr(leaf, "weak", False))
    return leaf


def _shift(x: NumpyArray) -> int:
    """Return the tag's offset: the payload's highest bits, which converting a float keeps."""
    return int(np.finfo(x.dtype).nmant - _GIVEN.bit_length() - 1)


def _tags(x: NumpyArray) -> NumpyArray:
    """Return each element's tag, which is 0 if it has none and -1 if it is no NaN."""
    if x.dtype.kind != "f":
        return np.full(x.shape, -1)
    return np.where(np.isnan(x), x.view(f"i{x.itemsize}") >> _shift(x) & _GIVEN, -1)


def _has_constant_nan(operands: Values) -> bool:
    """Return whether an operand has an untagged NaN, which only a constant can be."""
    return any((_tags(x) == 0).any() for x in operands)


def _tags_in(values: Values) -> list[int]:
    found = {int(tag) for x in values if _has_nan(x) for tag in np.unique(_tags(x))}
    return sorted(found - {-1, 0})


def _tagged(x: NumpyArray, tags: Any) -> NumpyArray:
    if not _has_nan(x):
        return x
    bits = np.dtype(f"i{x.itemsize}")
    nans = np.array(np.nan, x.dtype).view(bits) | np.asarray(tags, bits) << _shift(x)
    return np.where(np.isnan(x), np.asarray(nans).view(x.dtype), x)


def _evaluate(node: Node, operands: Values) -> Values:
    return [np.asarray(x) for x in apply_node(node, [Concrete(x) for x in operands])]


class _Place(NamedTuple):
    location: Location
    loops: str
    """This names the iteration of each enclosing loop, for a message."""


def _subject(operation: str, location: Location) -> str:
    if location.derivative_of:
        return f"`{operation}`, in the derivative of `{location.derivative_of}`,"
    return f"`{operation}`"


def _line(place: _Place) -> str:
    return describe_location(place.location) + place.loops


def _nan_error(operation: str, place: _Place, example: str, infinity: str) -> FloatingPointError:
    """Return the error that blames an operation. `infinity` says where an operand became one."""
    location = place.location
    direction = " in the backward pass" if location.is_backward else ""
    lines = [
        f"{_subject(operation, location)} made a NaN{direction} at {_line(place)}{example}.",
        infinity and f"The last infinity before it came from {infinity}.",
        _ADVICE_ON_SLOPES if location.derivative_of or location.is_backward else _ADVICE,
    ]
    return leading_to(location, FloatingPointError("\n".join(filter(None, lines))))


def _example(node: Node, operands: Values, is_new: NumpyArray) -> str:
    if _has_constant_nan(operands):
        return ", from a constant NaN"
    if node.primitive.kind is not Kind.ELEMENTWISE:
        return ""
    values = ", ".join(str(x.flat[is_new.argmax()]) for x in operands)
    return f", as {node.primitive.name}({values})"


class _NanSearch:
    """This interpreter tags each new NaN with the number of the operation that made it."""

    def __init__(self) -> None:
        self.culprits: list[tuple[str, _Place, str, str]] = []
        """These are the arguments of `_nan_error` for each tag."""
        self.last_tested: list[int] = []
        """These are the tags that the latest comparison of NaNs met."""
        self.last_infinity = ""
        """This names the latest operation that made an infinity from finite operands."""

    def run(self, graph: Graph, inputs: Sequence[NumpyArray], place: _Place) -> Values:
        return replay(graph, inputs, partial(self.step, place))

    def step(self, outer: _Place, node: Node, operands: Values) -> Values:
        """Evaluate one node, and tag the NaNs that it makes."""
        primitive, place = node.primitive, _Place(node.location.within(outer.location), outer.loops)
        if primitive in (collective, collective.repeated):  # The other ranks may not be searching.
            return as_if_alone(*operands, **node.params)
        if primitive.has_effects:  # They have happened already.
            return []
        if primitive is cond:
            return self.run(node.params["branches"][int(operands[0])], operands[1:], place)
        if primitive.kind is Kind.CONTROL_FLOW:
            return (self.scan if primitive is scan else self.while_loop)(node, operands, place)
        results = _evaluate(node, operands)
        if primitive.kind is Kind.GENERATOR:
            return [_tagged(x, _GIVEN) if x.shape else x for x in results]
        if primitive.kind is Kind.VIEW:
            return results
        if _has_infinity(results) and not _has_infinity(operands):
            self.last_infinity = f"{_subject(primitive.name, place.location)} at {_line(place)}"
        if primitive in (equal, not_equal):
            self.last_tested = _tags_in(operands) or self.last_tested
        if not any(map(_has_nan, results)):
            return results
        return [self.attribute(node, operands, n, x, place) for n, x in enumerate(results)]

    def attribute(
        self, node: Node, operands: Values, number: int, result: NumpyArray, place: _Place
    ) -> NumpyArray:
        """Give each NaN of `result` the earliest tag of those that suffice to make it."""
        tags, arriving = _tags(result), _tags_in(operands)
        if len(arriving) <= 1 and not (tags == 0).any():
            return result

        def nans_with_only(kept: int) -> NumpyArray:
            ones = [
                np.where(np.isin(_tags(x), (-1, 0, kept)), x, x.dtype.type(1)) for x in operands
            ]
            return np.asarray(np.isnan(_evaluate(node, ones)[number]) & (tags >= 0))

        # A sort by other keys or a factorisation of other values says nothing of these.
        is_traceable = node.primitive.kind not in _UNTRACEABLE and len(node.outputs) == 1
        if is_traceable and len(arriving) <= _MOST_TAGS_TOLD_APART:
            for tag in reversed(arriving):
                tags = np.where(nans_with_only(tag), tag, tags)
        is_new = tags == 0
        if arriving:
            is_new = nans_with_only(0) if is_traceable else np.zeros_like(is_new)
            tags = np.where(tags == 0, arriving[0], tags)
        if self.last_tested and _has_constant_nan(operands):
            # This is how `median` and its like pass on a NaN that they have found.
            tags = np.where(is_new, self.last_tested[0], tags)
        elif is_new.any():
            example = _example(node, operands, is_new)
            infinity = self.last_infinity if _has_infinity(operands) else ""
            self.culprits.append((node.primitive.name, place, example, infinity))
            tags = np.where(is_new, min(len(self.culprits), _GIVEN - 1), tags)
        return _tagged(result, tags)

    def iteration(self, graph: Graph, place: _Place, step: int) -> Callable[..., Values]:
        words = f", in step {step} of the loop at {describe_location(place.location)}"
        return lambda *inputs: self.run(graph, inputs, place._replace(loops=words + place.loops))

    def scan(self, node: Node, operands: Values, place: _Place) -> Values:
        first, count, length = (node.params[key] for key in ("consts", "carries", "length"))
        consts, carry, xs = operands[:first], operands[first:][:count], operands[first + count :]
        stacks = [np.empty(*var.type) for var in node.outputs[count:]]
        for step in reversed(range(length)) if node.params["reverse"] else range(length):
            body = self.iteration(node.params["graph"], place, step)
            results = body(*consts, *carry, *[x[step, ...] for x in xs])
            carry = results[:count]
            for stack, row in zip(stacks, results[count:], strict=True):
                stack[step] = row
        return carry + stacks

    def while_loop(self, node: Node, operands: Values, place: _Place) -> Values:
        first, step = node.params["consts"], 0
        consts, carry = operands[:first], operands[first:]
        while self.iteration(node.params["test"], place, step)(*consts, *carry)[0]:
            carry = self.iteration(node.params["body"], place, step)(*consts, *carry)
            step += 1
        return carry


def debug_nans(enable: bool = True) -> AbstractContextManager[None]:
    """Within this, a transformed function that returns a NaN of its own making raises
    `FloatingPointError`, which names the first operation and the line that made it.

    A NaN that is masked off, or that comes in with the arguments, is no fault.
    """
    return setting("supervisor", call_checked if _flag("debug_nans", enable) else None)


def disable_jit(disable: bool = True) -> AbstractContextManager[None]:
    """Within this, Python runs jitted functions, loops and branches, so `print` and `pdb` work."""
    return setting("in_python", _flag("disable_jit", disable))


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, int):
        raise TypeError(
            f"`{name}` takes True or False, got {type(value).__name__}.\n"
            f"Write `with {name}():`, or `@{name}()` above a function."
        )
    return bool(value)
