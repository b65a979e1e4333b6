"""`custom_jvp` and `custom_vjp`: functions whose derivatives are given by hand."""

import functools
import inspect
from collections.abc import Sequence
from itertools import compress
from typing import Any

from tracer import primitives as prim
from tracer.control.builders import with_zeros
from tracer.control.custom_calls import Call
from tracer.control.rules import ReverseRule, custom_linear
from tracer.control.signature import name_of
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.tracing import current_trace
from tracer.transforms.arguments import Arguments, Function, positions, require_callable
from tracer.transforms.forward import spread
from tracer.transforms.pickling import Recipe, name_for_pickling
from tracer.transforms.staging import Input, stage

Derivative = tuple[list[Array], list[Array]]


class _Custom:
    _transform: str

    def __init__(self, fun: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        require_callable(self._transform, fun)
        functools.update_wrapper(self, fun, updated=())
        self.fun = fun
        self.nondiff_argnums = nondiff_argnums
        self._rules: tuple[Any, ...] = ()
        """The user's functions, where the guards of `jit` look for them."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if current_trace() is None:
            return self.fun(*args, **kwargs)
        args = self._by_position(args, kwargs)
        fixed = positions("nondiff_argnums", self.nondiff_argnums, len(args))
        return Call(self._transform, self.fun, args, fixed).record(self._derivative)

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

    def _define(self, *rules: Function) -> None:
        for rule in rules:
            require_callable(self._transform, rule)
        self._rules = rules

    def _require_rules(self, method: str) -> None:
        if not self._rules:
            name = name_of(self.fun)
            raise AttributeError(
                f"`{name}` is a `{self._transform}` function with no rule.\n"
                f"Give it one with `{name}.{method}(...)`."
            )

    def _derivative(self, call: Call, primals: list[Array], tangents: list[Array]) -> Derivative:
        raise NotImplementedError


class custom_jvp(_Custom):
    """`fun`, with a forward-mode rule from which all its derivatives come, of any order.

    The arguments at `nondiff_argnums` may be any values, and get no derivative.
    """

    _transform = "custom_jvp"

    def defjvp(self, jvp: Function) -> Function:
        """`jvp(*nondiff, primals, tangents)` gives the result and its tangent, which is linear in
        `tangents`. An integer's tangent is zero."""
        self._define(jvp)
        return jvp

    def defjvps(self, *jvps: Function | None) -> None:
        """For each argument, None or its share of the tangent: `jvp(tangent, result, *primals)`."""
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

    def _derivative(self, call: Call, primals: list[Array], tangents: list[Array]) -> Derivative:
        self._require_rules("defjvp")
        pair = self._rules[0](*call.fixed, *map(call.arguments.tree.unflatten, (primals, tangents)))
        result, tangent = _pair(pair, f"The rule of `{call.name}`", "(result, tangent)")
        return call.results("value", result), call.results("tangent", tangent, floats_only=True)


class custom_vjp(_Custom):
    """`fun`, with a reverse-mode rule. Forward mode works too, if that rule is linear.

    The arguments at `nondiff_argnums` may be any values, and get no derivative.
    """

    _transform = "custom_vjp"

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """`fwd(*args)` gives `(result, residuals)`, and `bwd(*nondiff, residuals, cotangent)` gives
        a tuple with a cotangent for each other argument, in which None stands for zeros."""
        self._define(fwd, bwd)

    def _derivative(self, call: Call, primals: list[Array], tangents: list[Array]) -> Derivative:
        self._require_rules("defvjp")
        forward, backward = self._rules
        pair = call.arguments.call(primals, forward)
        result, residuals = _pair(pair, f"The `fwd` of `{call.name}`", "(result, residuals)")
        results = call.results("value", result)
        types, weak = call.body.graph.output_types, call.body.out_weak
        is_float = [type.dtype.kind == "f" for type in types]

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


def _cotangents(call: Call, given: Any) -> list[Array | None]:
    """One for each leaf of the arguments, from what `bwd` gave."""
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
        if leaf is None or x.dtype.kind != "f"
        else call.like(leaf, x.type, x.weak, "cotangent", name)
        for leaf, x, name in zip(flat, call.primals, call.arguments.names, strict=True)
    ]


def _may_stand_for(cotangent: Any, argument: Any) -> bool:
    return cotangent is None or isinstance(argument, Array)
