"""Tracing a call of a function that has a custom derivative, together with its rule.

The rule is traced at the call, while the values that it closes over can still become operands.
Where it calls the function again, the rule of that call waits until its order is wanted.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tracer import primitives as prim
from tracer.control.precision import allows_tf32, default_matmul_precision
from tracer.control.rules import ForwardRule, custom
from tracer.control.signature import name_of
from tracer.control.wrappers import stage_at
from tracer.core import tree
from tracer.core.array import Array, Concrete
from tracer.core.errors import DTypeError, EscapedTracerError, ShapeError
from tracer.core.graph import Graph, Type, Var
from tracer.core.tracing import Tracer, capture_key, current_trace, resumed
from tracer.transforms.arguments import Arguments, Function, named_array
from tracer.transforms.staging import Input, Staged, stage

# A factory may make a new function for each order, and so hide that its rule is recursive.
_DEEPEST_TRACED_AT_ONCE = 4

Captures = dict[Hashable, Array]
Derivative = Callable[["Call", list[Array], list[Array]], tuple[list[Array], list[Array]]]
"""`(call, flat primals, flat tangents) -> (flat results, flat tangents)`"""


@dataclass
class _OpenCall:
    function: Function
    captures: Captures
    """What the calls of `function` within must take as operands, for the sake of their rules."""
    recurs: bool = False


class _ThreadState(threading.local):
    calls: tuple[_OpenCall, ...] = ()


_open = _ThreadState()


@contextlib.contextmanager
def _within(*calls: _OpenCall) -> Iterator[None]:
    outer, _open.calls = _open.calls, calls
    try:
        yield
    finally:
        _open.calls = outer


class Call:
    """A traced call, which is differentiated by all the arguments that are not `fixed`."""

    def __init__(
        self, transform: str, function: Function, args: Sequence[Any], fixed: Sequence[int]
    ) -> None:
        self.name = name_of(function)
        args = [_detached(x) if index in fixed else x for index, x in enumerate(args)]
        self.fixed = [args[index] for index in sorted(fixed)]
        varying = [index for index in range(len(args)) if index not in fixed]
        self.arguments = Arguments(transform, function, args, {}, varying)
        self.primals = [self.arguments.array(i) for i in range(len(self.arguments.leaves))]
        self._trace = current_trace()
        self._precision = "tensorfloat32" if allows_tf32() else None
        self._open = _OpenCall(function, _by_variable(_captured(self.fixed)))
        self._is_traced_at_once = len(_open.calls) < _DEEPEST_TRACED_AT_ONCE
        for outer in _open.calls:
            if outer.function is function:
                outer.recurs, self._is_traced_at_once = True, False
                self._open.captures |= outer.captures
        with _within(*_open.calls, self._open):
            self.body = stage_at(self.arguments, self.primals)
        self._open.captures |= _by_variable(self.body.captures)

    def record(self, derivative: Derivative) -> Any:
        """What the function returns."""
        early = self._stage_early(derivative) if self._is_traced_at_once else None

        @functools.cache
        def rule_graph() -> Graph:
            precision = default_matmul_precision(self._precision)
            with resumed(self._trace), _within(self._open), precision:
                return self._with_captures(early or self._stage_rule(derivative))

        operands = [*self.primals, *self._open.captures.values()]
        rule = ForwardRule(
            self.name, len(self.primals), rule_graph, (early.graph,) if early else ()
        )
        return self.body.results(custom(operands, self._with_captures(self.body), rule))

    def _stage_early(self, derivative: Derivative) -> Staged | None:
        """A rule that fails raises again when a derivative is wanted, and no sooner."""
        with contextlib.suppress(Exception), _within(*_open.calls, self._open):
            staged = self._stage_rule(derivative)
            known = len(self._open.captures)
            self._open.captures |= _by_variable(staged.captures)
            is_complete = len(self._open.captures) == known or not self._open.recurs
            return staged if is_complete else self._stage_rule(derivative)
        return None

    def _stage_rule(self, derivative: Derivative) -> Staged:
        def rule(primals: list[Array], tangents: list[Array]) -> Any:
            return derivative(self, primals, tangents)

        inputs = [Input(x.type, x.weak, x) for x in self.primals]
        inputs += [Input(x.type, x.weak) for x in self.primals]
        arguments = Arguments(self.arguments.transform, rule, [self.primals] * 2, {})
        return stage(arguments, dict(enumerate(inputs)))

    def _with_captures(self, staged: Staged) -> Graph:
        """The graph, taking all of this call's captures, after the arguments."""
        staged = staged.with_constants(
            lambda x: type(x) is Concrete and capture_key(x) not in self._open.captures
        )
        graph, count = staged.graph, len(self.primals)
        first_capture = len(graph.inputs) - len(staged.captures)
        inner = dict(zip(_by_variable(staged.captures), graph.inputs[first_capture:], strict=True))
        if not inner.keys() <= self._open.captures.keys():
            raise EscapedTracerError(
                f"The rule of `{self.name}` closes over a traced value that was not in use when "
                "the function was called.\nPass that value as an argument."
            )
        captures = [inner.get(key) or Var(x.type) for key, x in self._open.captures.items()]
        inputs = [*graph.inputs[:count], *captures, *graph.inputs[count:first_capture]]
        return Graph(inputs, graph.nodes, graph.outputs)

    def results(self, role: str, given: Any, *, floats_only: bool = False) -> list[Array]:
        """The leaves of a value that a rule gave, which must be like the function's result."""
        body = self.body
        leaves, structure = tree.flatten(given)
        if not structure.pairs_with(body.out_tree):
            raise TypeError(
                f"The rule of `{self.name}` must give a {role} with the structure of the "
                f"function's result, {body.out_tree}, got {structure}."
            )
        rows = zip(body.graph.output_types, body.out_weak, tree.leaf_paths(structure), strict=True)
        return [
            prim.zeros(type)
            if floats_only and type.dtype.kind != "f"
            else self.like(leaf, type, weak, role, f"result{path}")
            for leaf, (type, weak, path) in zip(leaves, rows, strict=True)
        ]

    def like(self, given: Any, type: Type, weak: bool, role: str, name: str) -> Array:
        """A leaf that a rule gave as the `role` of the value `name`, which has this type."""
        subject = f"The {role} that the rule of `{self.name}` gives for `{name}`"
        advice = f"Give it the shape and dtype of `{name}`."
        x = named_array(given, f"{subject} is no array", advice)
        if (weak or x.weak) and type.dtype.kind == "f":
            x = prim.convert(x, type.dtype)
        if x.type != type:
            error = ShapeError if x.shape != type.shape else DTypeError
            raise error(f"{subject} must be {type}, got {x.type}.\n{advice}")
        return x


def _by_variable(captures: Sequence[Array]) -> Captures:
    return {capture_key(x): x for x in captures}


def _captured(argument: Any) -> list[Array]:
    """Return the leaves that any trace which uses them must take as operands."""
    arrays = [x for x in tree.leaves(argument) if isinstance(x, Array)]
    return [x for x in arrays if isinstance(x, Tracer) or x.placement]


def _detached(argument: Any) -> Any:
    def detach(leaf: Any) -> Any:
        is_float = isinstance(leaf, Tracer) and leaf.dtype.kind == "f"
        return prim.stop_gradient(leaf) if is_float else leaf

    return tree.map(detach, argument) if _captured(argument) else argument
