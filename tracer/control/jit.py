"""`jit`: trace a function once for each signature, and run it as native code."""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, overload

from tracer.control import compiled
from tracer.control.call import call
from tracer.control.guards import find_guards
from tracer.control.precision import precision_guard
from tracer.control.programs import Program, ProgramCache, cache_for
from tracer.control.signature import (
    Names,
    Numbers,
    Selection,
    Signature,
    Static,
    flatten_call,
    name_of,
    select,
)
from tracer.core.array import Array, Concrete
from tracer.core.tracing import concrete_value, current_trace, to_array
from tracer.transforms.arguments import Arguments, Function, require_callable
from tracer.transforms.staging import Input, stage


@overload
def jit(
    fun: Function,
    *,
    static_argnums: Numbers = None,
    static_argnames: Names = None,
    donate_argnums: Numbers = None,
    donate_argnames: Names = None,
) -> "Jitted": ...


@overload
def jit(
    *,
    static_argnums: Numbers = None,
    static_argnames: Names = None,
    donate_argnums: Numbers = None,
    donate_argnames: Names = None,
) -> Callable[[Function], "Jitted"]: ...


def jit(
    fun: Any = ...,
    *,
    static_argnums: Numbers = None,
    static_argnames: Names = None,
    donate_argnums: Numbers = None,
    donate_argnames: Names = None,
) -> Any:
    """`fun`, compiled. Write `jit(f)`, `@jit` or `@jit(static_argnums=...)`.

    Arguments are pytrees of arrays and numbers. `fun` is traced again when their structure, shapes
    or dtypes change, and when a global, closure variable, attribute or item that it reads is
    rebound. A NumPy array that it reads from outside is copied, so later writes to it go unseen.

    A static argument is any hashable value: `fun` sees the value itself, and is traced for each.
    A donated `Array` may give its memory to a result, and cannot be used after the call.
    """

    def decorate(function: Function) -> Jitted:
        require_callable("jit", function)
        static = select(function, "static", static_argnums, static_argnames)
        donated = select(function, "donate", donate_argnums, donate_argnames)
        if both := (static.names & donated.names) or (static.positions & donated.positions):
            raise ValueError(
                f"An argument of `{name_of(function)}` may be static or donated, but "
                f"{sorted(both)} is listed as both.\nA static argument has no memory to donate."
            )
        return Jitted(function, static, donated)

    return decorate if fun is ... else decorate(fun)


class Jitted:
    """A compiled function."""

    # With `__call__` in a slot, a call reaches the native dispatcher without a Python frame.
    __slots__ = ("__call__", "__dict__", "__weakref__", "_caller")
    __call__: Function
    __qualname__: str

    def __init__(self, function: Function, static: Selection, donated: Selection) -> None:
        functools.update_wrapper(self, function, updated=())
        self._caller = _Caller(function, static, donated, cache_for(function, (static, donated)))
        self.__call__ = self._call_before_dispatch

    def _call_before_dispatch(self, /, *args: Any, **kwargs: Any) -> Any:
        """A function that is only ever traced needs no back end."""
        if current_trace() is not None:
            return self._caller(*args, **kwargs)
        self.__call__ = compiled.backend().dispatcher(self._caller.cache.plans, self._caller)
        return self(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Function:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name where it has taken the place of its function, and otherwise by that function."""
        try:
            if operator.attrgetter(self.__qualname__)(sys.modules[self.__module__]) is self:
                return self.__qualname__
        except (AttributeError, KeyError):
            pass
        return Jitted, (self._caller.function, self._caller.static, self._caller.donated)

    def __repr__(self) -> str:
        return f"jit({name_of(self._caller.function)})"


@dataclass(frozen=True, eq=False)
class _Caller:
    """Carries out the calls for which the dispatcher has no plan, and makes plans for them."""

    function: Function
    static: Selection
    donated: Selection
    cache: ProgramCache

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten_call(self.function, self.static, args, kwargs)
        try:
            arrays = [to_array(leaf, borrow=True) for leaf in leaves]
        except (TypeError, OverflowError):
            arrays = None
        if arrays is None:  # Again, at more cost, for an error that names the leaf.
            arguments = self._arguments(args, kwargs)
            arrays = [arguments.array(index, borrow=True) for index in range(len(leaves))]
        signature = Signature(structure, tuple([(x.type, x.weak) for x in arrays]))
        program = self.cache.find(signature) or self._trace(signature, args, kwargs)
        staged = program.staged
        if current_trace() is None:
            outputs = self._run(program, leaves, arrays)
        else:
            name = name_of(self.function)
            outputs = call(*arrays, *staged.captures, graph=staged.graph, name=name)
        return staged.results(outputs)

    def _arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        keys: list[int | str] = [*range(len(args)), *sorted(kwargs)]
        traced = [key for key in keys if not self.static.has(key, len(args))]
        return Arguments("jit", self.function, args, kwargs, traced)

    def _trace(self, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> Program:
        statics = [child.aux for _, child, _ in signature.arguments() if child.kind is Static]
        function = self.function
        if args and args[0] is not None and self.static.has(0, len(args)):
            function = MethodType(function, args[0])  # This guards what a method reads of `self`.
        guards = [precision_guard(), *find_guards([function, *statics])]
        inputs = {index: Input(*leaf) for index, leaf in enumerate(signature.leaves)}
        staged = stage(self._arguments(args, kwargs), inputs)
        # What the function rebinds itself, such as a counter, would make it trace for ever.
        program = Program(signature, [guard for guard in guards if guard.holds()], staged)
        if not staged.captures:
            self.cache.add(program, self.function)
        return program

    def _run(self, program: Program, leaves: list[Any], arrays: list[Array]) -> list[Array]:
        # Only the user's own handles are donated; for the rest, pass the values.
        values = [
            leaf if isinstance(leaf, Concrete) else concrete_value(array)
            for leaf, array in zip(leaves, arrays, strict=True)
        ]
        donated = program.signature.leaves_of(self.donated)
        if all(map(compiled.backend().reads_natively, leaves)):
            self._plan(program, leaves, donated)
        results = compiled.run(program.staged.graph, values, donated)
        if program.staged.graph.has_effects:
            self.cache.drop_broken_item_guards(program)
        return list(map(Concrete, results))

    def _plan(self, program: Program, leaves: list[Any], donated: tuple[int, ...]) -> None:
        kinds = tuple(map(type, leaves))
        if kinds not in program.plans:
            program.plans[kinds] = plan = compiled.backend().tree_plan(
                compiled.executable(program.staged.graph, donated),
                donated,
                arguments=program.signature.structure,
                leaves=leaves,
                guards=program.guards,
                results=program.staged.out_tree,
                weak_results=program.staged.out_weak,
            )
            self.cache.plans.insert(0, plan)
