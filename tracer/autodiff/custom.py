"""`custom_jvp` and `custom_vjp`: functions whose derivatives are given by hand.

The rule is traced at the call, while the values that it closes over can still become operands.
Where it calls the function again, the rule of that call waits until its order is wanted.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from tracer import primitives as prim
from tracer.autodiff.api import matching_array
from tracer.autodiff.custom_primitives import ForwardRule, ReverseRule, custom, custom_linear
from tracer.autodiff.jvp import spread, with_zeros
from tracer.core import tree
from tracer.core.array import Array, Concrete
from tracer.core.context import allows_tf32, context, default_matmul_precision, overriding
from tracer.core.dtypes import is_inexact
from tracer.core.errors import EscapedTracerError
from tracer.core.graph import Flags, Graph, Type, Var
from tracer.core.tracing import Tracer, capture_key, current_trace, resumed
from tracer.transforms.arguments import (
    Arguments,
    Function,
    Recipe,
    all_but,
    name_for_pickling,
    name_of,
    positions,
    require_callable,
)
from tracer.transforms.inspection import ShapeDtypeStruct
from tracer.transforms.staging import Input, Staged, stage, stage_at

# A factory may make a new function for each order, and so hide that its rule is recursive.
_DEEPEST_TRACED_AT_ONCE = 4

Captures = dict[Hashable, Array]
Derivative = tuple[list[Array], list[Array]]
DerivativeRule = Callable[["_Call", list[Array], list[Array], Flags], Derivative]
"""A rule maps a call, flat primals, their tangents and which of those vary, to the results' own."""


class SymbolicZero(ShapeDtypeStruct):
    """With `symbolic_zeros`, this stands for a tangent or cotangent that is known to be zero."""


@dataclass
class CustomVJPPrimal:
    """With `symbolic_zeros`, `fwd` gets this for each array among its arguments."""

    value: Any
    perturbed: bool
    """Whether a derivative by it is wanted."""


@dataclass
class _OpenCall:
    function: Function
    captures: Captures
    """Recursive calls of `function` must take these as operands, for the sake of their rules."""
    recurs: bool = False


def _within(*calls: _OpenCall) -> contextlib.AbstractContextManager[None]:
    return overriding("custom_calls", calls)


class _Call:
    """This traces one call, which is differentiated by all the arguments that are not `fixed`."""

    def __init__(
        self, transform: str, function: Function, args: Sequence[Any], fixed: Sequence[int]
    ) -> None:
        self.name = name_of(function)
        args = [_detached(x) if index in fixed else x for index, x in enumerate(args)]
        self.fixed = [args[index] for index in sorted(fixed)]
        self.arguments = Arguments(transform, function, args, {}, all_but(fixed, args, {}))
        self.primals = self.arguments.arrays()
        self._trace = current_trace()
        self._precision = "tensorfloat32" if allows_tf32() else None
        self._open = _OpenCall(function, _by_variable(_captured(self.fixed)))
        self._is_traced_at_once = len(context.custom_calls) < _DEEPEST_TRACED_AT_ONCE
        for outer in context.custom_calls:
            if outer.function is function:
                outer.recurs, self._is_traced_at_once = True, False
                self._open.captures |= outer.captures
        with _within(*context.custom_calls, self._open):
            self.body = stage_at(self.arguments, self.primals)
        self._open.captures |= _by_variable(self.body.captures)

    def record(self, derivative: DerivativeRule, symbolic_zeros: bool) -> Any:
        """Record the call with this rule, and return what the function returns.

        Only with `symbolic_zeros` does the rule depend on which arguments vary.
        """
        floats = tuple(is_inexact(x.dtype) for x in self.primals)
        early = self._stage_early(derivative, floats) if self._is_traced_at_once else None

        @functools.cache
        def graph_for(varying: Flags) -> Graph:
            precision = default_matmul_precision(self._precision)
            with resumed(self._trace), _within(self._open), precision:
                staged = early if varying == floats else None
                return self._with_captures(staged or self._stage_rule(derivative, varying))

        def rule_graph(varying: Flags) -> Graph:
            return graph_for(varying if symbolic_zeros else floats)

        operands = [*self.primals, *self._open.captures.values()]
        traced = (early.graph,) if early else ()
        rule = ForwardRule(self.name, len(self.primals), rule_graph, traced)
        return self.body.results(custom(operands, self._with_captures(self.body), rule))

    def _stage_early(self, derivative: DerivativeRule, varying: Flags) -> Staged | None:
        """Trace the rule now. If it fails, it raises when a derivative is wanted, and no sooner."""
        with contextlib.suppress(Exception), _within(*context.custom_calls, self._open):
            staged = self._stage_rule(derivative, varying)
            known = len(self._open.captures)
            self._open.captures |= _by_variable(staged.captures)
            is_complete = len(self._open.captures) == known or not self._open.recurs
            return staged if is_complete else self._stage_rule(derivative, varying)
        return None

    def _stage_rule(self, derivative: DerivativeRule, varying: Flags) -> Staged:
        def rule(primals: list[Array], tangents: list[Array]) -> Any:
            return derivative(self, primals, tangents, varying)

        inputs = [Input(x.type, x.weak, x) for x in self.primals]
        inputs += [Input(x.type, x.weak) for x in self.primals]
        arguments = Arguments(self.arguments.transform, rule, [self.primals] * 2, {})
        return stage(arguments, dict(enumerate(inputs)))

    def _with_captures(self, staged: Staged) -> Graph:
        """Return the graph, made to take all of this call's captures after the arguments."""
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
        """Return the leaves of a value that a rule gave, which must be like the result."""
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
            if floats_only and not is_inexact(type.dtype)
            else self.like(leaf, type, weak, role, f"result{path}")
            for leaf, (type, weak, path) in zip(leaves, rows, strict=True)
        ]

    def like(self, given: Any, type: Type, weak: bool, role: str, name: str) -> Array:
        """Check a leaf that a rule gave as the `role` of the value `name`, of this type."""
        if isinstance(given, SymbolicZero):
            given = prim.zeros(given.type)
        subject = f"The {role} that the rule of `{self.name}` gives for `{name}`"
        return matching_array(given, type, subject, name, weak)


def _by_variable(captures: Sequence[Array]) -> Captures:
    return {capture_key(x): x for x in captures}


def _captured(argument: Any) -> list[Array]:
    """Return the leaves that any trace which uses them must take as operands."""
    arrays = [x for x in tree.leaves(argument) if isinstance(x, Array)]
    return [x for x in arrays if isinstance(x, Tracer) or x.placement]


def _detached(argument: Any) -> Any:
    def detach(leaf: Any) -> Any:
        is_float = isinstance(leaf, Tracer) and is_inexact(leaf.dtype)
        return prim.stop_gradient(leaf) if is_float else leaf

    return tree.map(detach, argument) if _captured(argument) else argument


class _Custom:
    _transform: str

    def __init__(self, fun: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        require_callable(self._transform, fun)
        functools.update_wrapper(self, fun, updated=())
        self.fun = fun
        self.nondiff_argnums = nondiff_argnums
        self._rules: tuple[Any, ...] = ()
        """These are the user's functions, kept where the guards of `jit` look for them."""
        self._symbolic_zeros = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if current_trace() is None:
            return self.fun(*args, **kwargs)
        args = self._by_position(args, kwargs)
        fixed = positions("nondiff_argnums", self.nondiff_argnums, len(args))
        call = _Call(self._transform, self.fun, args, fixed)
        return call.record(self._derivative, self._symbolic_zeros)

    def __reduce__(self) -> str | Recipe:
        return name_for_pickling(self) or (type(self), (self.fun,), vars(self))

    def _by_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        try:
            signature = inspect.signature(self.fun)
        except (TypeError, ValueError):  # Some builtins do not say.
            pass
        else:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, {key: kwargs[key] for key in bound.kwargs if key in kwargs}
        if kwargs:
            raise TypeError(
                f"The rules of `{name_of(self.fun)}` get their arguments by position, and "
                f"{sorted(kwargs)} has none.\nMake it a positional parameter."
            )
        return args

    def _define(self, *rules: Function, symbolic_zeros: bool = False) -> None:
        for rule in rules:
            require_callable(self._transform, rule)
        self._rules, self._symbolic_zeros = rules, symbolic_zeros

    def _require_rules(self, method: str) -> None:
        if not self._rules:
            name = name_of(self.fun)
            raise AttributeError(
                f"`{name}` is a `{self._transform}` function with no rule.\n"
                f"Give it one with `{name}.{method}(...)`."
            )

    def _derivative(
        self, call: _Call, primals: list[Array], tangents: list[Array], varying: Flags
    ) -> Derivative:
        raise NotImplementedError


class custom_jvp(_Custom):
    """Give `fun` a forward-mode rule, from which all its derivatives come, of any order.

    The arguments at `nondiff_argnums` may be any values, and get no derivative.
    """

    _transform = "custom_jvp"

    def defjvp(self, jvp: Function, symbolic_zeros: bool = False) -> Function:
        """Set the rule: `jvp(*nondiff, primals, tangents)` gives the result and its tangent.

        That must be linear in `tangents`. An integer's tangent is zero. With `symbolic_zeros`,
        an argument that does not vary has a `SymbolicZero` as its tangent.
        """
        self._define(jvp, symbolic_zeros=symbolic_zeros)
        return jvp

    def defjvps(self, *jvps: Function | None) -> None:
        """Set, for each argument, None or its tangent's share: `jvp(tangent, result, *primals)`."""
        if self.nondiff_argnums:
            raise TypeError("`defjvps` cannot be used with `nondiff_argnums`.\nUse `defjvp`.")
        self._define(functools.partial(self._total, jvps), *filter(None, jvps))

    def _total(
        self, jvps: Sequence[Function | None], primals: Sequence[Any], tangents: Sequence[Any]
    ) -> tuple[Any, Any]:
        if len(jvps) != len(primals):
            raise TypeError(
                f"`defjvps` needs a rule or None for each of the {len(primals)} arguments of "
                f"`{name_of(self.fun)}`, got {len(jvps)}."
            )
        result = self(*primals)
        shares = [jvp(t, result, *primals) for jvp, t in zip(jvps, tangents, strict=True) if jvp]
        if not shares:
            return result, tree.map(lambda x: prim.zeros(x.type), result)
        return result, tree.map(lambda *terms: sum(terms[1:], terms[0]), *shares)

    def _derivative(
        self, call: _Call, primals: list[Array], tangents: list[Array], varying: Flags
    ) -> Derivative:
        self._require_rules("defjvp")
        seeds: list[Any] = [
            t if varies or not self._symbolic_zeros else SymbolicZero(*t.type)
            for t, varies in zip(tangents, varying, strict=True)
        ]
        pair = self._rules[0](*call.fixed, *map(call.arguments.tree.unflatten, (primals, seeds)))
        result, tangent = _pair(pair, f"The rule of `{call.name}`", "(result, tangent)")
        return call.results("value", result), call.results("tangent", tangent, floats_only=True)


class custom_vjp(_Custom):
    """Give `fun` a reverse-mode rule. Forward mode works too, if that rule is linear.

    The arguments at `nondiff_argnums` may be any values, and get no derivative.
    """

    _transform = "custom_vjp"

    def defvjp(self, fwd: Function, bwd: Function, symbolic_zeros: bool = False) -> None:
        """`fwd(*args)` gives `(result, residuals)`, and `bwd(*nondiff, residuals, cotangent)` gives
        a tuple with a cotangent for each other argument, in which None stands for zeros.

        With `symbolic_zeros`, `fwd` gets a `CustomVJPPrimal` in the place of each array.
        """
        self._define(fwd, bwd, symbolic_zeros=symbolic_zeros)

    def _derivative(
        self, call: _Call, primals: list[Array], tangents: list[Array], varying: Flags
    ) -> Derivative:
        """Run `fwd`, and give its result tangents from a linear map whose transpose is `bwd`."""
        self._require_rules("defvjp")
        forward, backward = self._rules
        given = list(map(CustomVJPPrimal, primals, varying)) if self._symbolic_zeros else primals
        pair = call.arguments.call(given, forward)
        result, residuals = _pair(pair, f"The `fwd` of `{call.name}`", "(result, residuals)")
        results = call.results("value", result)
        types, weak = call.body.graph.output_types, call.body.out_weak
        is_float = [is_inexact(type.dtype) for type in types]

        def pull_back(cotangents: list[Array]) -> list[Array | None]:
            seeds = with_zeros(spread(cotangents, is_float), types)
            return _cotangents(call, backward(*call.fixed, residuals, call.body.results(seeds)))

        # The residuals reach `bwd` as captures, so they need not be arrays.
        inputs = dict(enumerate(compress(map(Input, types, weak), is_float)))
        staged = stage(Arguments(self._transform, pull_back, [list(inputs)], {}), inputs)
        reached = compress(tangents, [child.num_leaves for child in staged.out_tree.children])
        rule = ReverseRule.of(call.name, staged)
        found = custom_linear([*staged.captures, *reached], rule) if staged.graph.outputs else []
        slopes = spread(found, is_float) if found else [None] * len(types)
        return results, with_zeros(slopes, types)


def _pair(given: Any, subject: str, form: str) -> Sequence[Any]:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError(f"{subject} must give a pair `{form}`, got {tree.structure(given)}.")
    return given


def _cotangents(call: _Call, given: Any) -> list[Array | None]:
    """Return a cotangent or None for each leaf of the arguments, from what `bwd` gave."""
    structure = call.arguments.tree
    given = tuple(given) if isinstance(given, list) else given
    try:
        # None may stand for a whole argument, or for any part of one.
        leaves, found = tree.flatten(given, is_leaf=lambda x: x is None)
        parts = found.flatten_up_to(structure.unflatten(call.primals))
    except ValueError:
        parts = None
    if not isinstance(given, tuple) or parts is None or not all(map(_may_stand_for, leaves, parts)):
        raise TypeError(
            f"The `bwd` of `{call.name}` must give a tuple with a cotangent or None for each "
            f"argument, like {structure}, got {tree.structure(given)}.\n"
            "For one argument, return `(cotangent,)`."
        )
    flat = [leaf for leaf, part in zip(leaves, parts, strict=True) for _ in tree.leaves(part)]
    return [
        None
        if leaf is None or not is_inexact(x.dtype)
        else call.like(leaf, x.type, x.weak, "cotangent", name)
        for leaf, x, name in zip(flat, call.primals, call.arguments.names, strict=True)
    ]


def _may_stand_for(cotangent: Any, argument: Any) -> bool:
    return cotangent is None or isinstance(argument, Array)
