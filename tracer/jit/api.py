"""`jit`: trace a function once for each signature, and run it as native code."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, ParamSpec, TypedDict, TypeVar, Unpack, overload

from tracer.control_flow.bodies import run_in_python
from tracer.core import tree
from tracer.core.array import Array, Committed, Concrete
from tracer.core.backend import CallPattern
from tracer.core.cache import BoundedCache
from tracer.core.context import context, entry_point, is_debugging, setting
from tracer.core.devices import CPU, Device, backend, checked_name, default_device
from tracer.core.graph import Graph
from tracer.core.tracing import current_trace, require_untraced, to_array
from tracer.eager import execution
from tracer.jit.call import call
from tracer.jit.compiled import Compiled, Specialised
from tracer.jit.lowered import Lowered
from tracer.jit.program_cache import Program, ProgramCache, SharedCaches, cache_for
from tracer.jit.signature import Names, Numbers, Selection, Signature, flatten_call, select
from tracer.transforms.arguments import (
    Arguments,
    Function,
    Transformed,
    name_for_pickling,
    name_of,
    require_callable,
)
from tracer.transforms.inspection import described_inputs

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_MOST_VARIANTS = 256


class _Options(TypedDict, total=False):
    static_argnums: Numbers
    static_argnames: Names
    donate_argnums: Numbers
    donate_argnames: Names
    backend: Device | str | None


@overload
def jit(fun: Function, **options: Unpack[_Options]) -> "Jitted": ...
@overload
def jit(**options: Unpack[_Options]) -> Callable[[Function], "Jitted"]: ...
def jit(
    fun: Any = ...,
    *,
    static_argnums: Numbers = None,
    static_argnames: Names = None,
    donate_argnums: Numbers = None,
    donate_argnames: Names = None,
    backend: Device | str | None = None,
) -> Any:
    """Return `fun`, compiled. Write `jit(f)`, `@jit` or `@jit(static_argnums=...)`.

    Arguments are pytrees of arrays and numbers. `fun` is traced again when their structure, shapes
    or dtypes change, and when a global, closure variable, attribute, item or NumPy array that it
    reads from outside changes.

    A static argument is any hashable value: `fun` sees the value itself, and is traced for each.
    A donated `Array` may give its memory to a result, and cannot be used after the call.

    A call runs on the device that its arguments are placed on. If none is, `backend` decides
    ("cpu", "gpu" or a device), and then TRACER_BACKEND.
    """
    requested = None if backend is None else checked_name("`backend`", backend)

    def decorate(function: Function) -> Jitted:
        require_callable("jit", function)
        static = select(function, "static", static_argnums, static_argnames)
        donated = select(function, "donate", donate_argnums, donate_argnames)
        if both := (static.names & donated.names) or (static.positions & donated.positions):
            raise ValueError(
                f"An argument of `{name_of(function)}` may be static or donated, but "
                f"{sorted(both)} is listed as both.\nA static argument has no memory to donate."
            )
        return Jitted(function, static, donated, requested)

    return decorate if fun is ... else decorate(fun)


class Jitted:
    """A compiled function."""

    # With `__call__` in a slot, a call reaches the native dispatcher without a Python frame.
    __slots__ = ("__call__", "__dict__", "__weakref__", "_caller")
    __call__: Function
    __qualname__: str

    def __init__(
        self, function: Function, static: Selection, donated: Selection, backend: str | None = None
    ) -> None:
        cache, shared = cache_for(function, (static, donated, backend))
        self._adopt(_Caller(function, static, donated, backend, cache, shared))

    def _adopt(self, caller: "_Caller") -> None:
        functools.update_wrapper(self, caller.function, updated=())
        self._caller = caller
        self.__call__ = self._call_before_dispatch

    def _compile_transformed(self, transformed: Function, options: tuple[Any, ...]) -> Function:
        """Compile a transform of this function whole. `options` tell it from the others."""
        try:
            leaves, structure = tree.flatten(options)
            cache = self._caller.cache.for_transform((tree.static_key(leaves), structure))
        except (TypeError, ValueError):  # The transform has the better message.
            return transformed
        whole = Jitted.__new__(Jitted)
        static, shared = self._caller.static, self._caller.shared
        whole._adopt(_TransformCaller(transformed, static, Selection(), None, cache, shared))
        return whole

    @entry_point
    def _call_before_dispatch(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make a call, and load the dispatcher unless the function is only being traced."""
        if current_trace() is not None:
            return self._caller(*args, **kwargs)
        stubs, dispatcher = self._caller.cache.stubs, backend().dispatcher
        # With no stub to follow, the dispatcher is left to be compiled beside the first program.
        result = (dispatcher(stubs, self._caller) if stubs else self._caller)(*args, **kwargs)
        self.__call__ = dispatcher(stubs, self._caller)
        return result

    @entry_point
    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        """Return what this call compiles to. A `ShapeDtypeStruct` may stand for any array."""
        return self._caller.lower(args, kwargs)[0]

    def __get__(self, instance: Any, owner: type | None = None) -> Function:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle by name where it has taken its function's place, and else by that function."""
        if name := name_for_pickling(self):
            return name
        caller = self._caller
        if isinstance(caller, _TransformCaller) and isinstance(caller.function, Transformed):
            return caller.function.recipe
        return Jitted, (caller.function, caller.static, caller.donated, caller.backend)

    def __repr__(self) -> str:
        return f"jit({name_of(self._caller.function)})"


@dataclass(frozen=True, eq=False)
class _Caller:
    """Carries out the calls for which the dispatcher has no stub, and makes stubs for them."""

    function: Function
    static: Selection
    donated: Selection
    backend: str | None
    cache: ProgramCache
    shared: SharedCaches

    @entry_point
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Find or trace the call's program, and run it or record it in the open trace."""
        leaves, structure = flatten_call(self.function, self.static, args, kwargs)
        if context.in_python:
            return run_in_python(self._arguments(args, kwargs))
        try:
            arrays = [to_array(leaf, borrow=True) for leaf in leaves]
        except (TypeError, OverflowError):
            arrays = None
        if arrays is None:  # Again, at more cost, for an error that names the leaf.
            arguments = self._arguments(args, kwargs)
            arrays = [arguments.array(index, borrow=True) for index in range(len(leaves))]
        signature = Signature.of(structure, arrays)
        program = self._program(signature, leaves, args, kwargs)
        staged, name = program.staged, name_of(self.function)
        operands = [*arrays, *[to_array(x, borrow=True) for x in staged.captures]]
        if (trace := current_trace()) is None:
            require_untraced(operands)
            device = self._device(staged.graph, operands, args, kwargs)
            outputs = self._run(program, device, leaves, operands)
        else:
            trace.has_augmented_assignment |= staged.has_augmented_assignment
            if watch := context.watch:
                watch.inherited += program.guards
                watch.is_provisional |= program.is_provisional
            outputs = call(*operands, graph=staged.graph, name=name, backend=self.backend)
        return staged.results(outputs)

    def lower(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Lowered, list[Any]]:
        """Return the lowered call, and the operands that it would give its program."""
        leaves, structure = flatten_call(self.function, self.static, args, kwargs)
        inputs = described_inputs(self._arguments(args, kwargs)).values()
        signature = Signature.of(structure, inputs)
        with setting("in_python", False):
            staged = self._program(signature, leaves, args, kwargs).staged
        name, operands = name_of(self.function), [*leaves, *staged.captures]
        device = self._device(staged.graph, operands, args, kwargs)
        results = [f"result{path}" for path in tree.leaf_paths(staged.out_tree)]
        donated = signature.leaves_of(self.donated)
        compile = functools.partial(self._compile, signature)
        return Lowered(name, staged.graph, device or CPU, donated, results, compile), operands

    def _compile(self, signature: Signature, lowered: Lowered) -> Compiled:
        """Return a function for this signature alone, whose code for the CPU is ready."""
        function = Specialised(self.function, signature)
        jitted = Jitted(function, Selection(), function.renumbered(self.donated), self.backend)
        if lowered.device == CPU:
            own = jitted.lower(*function.args, **function.kwargs)
            execution.executable(own.graph, own.donated)
        return Compiled(jitted, lowered)

    def _arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        keys: list[int | str] = [*range(len(args)), *sorted(kwargs)]
        traced = [key for key in keys if not self.static.has(key, len(args))]
        return Arguments("jit", self.function, args, kwargs, traced)

    def _device(
        self, graph: Graph, operands: list[Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Device | None:
        def describe(index: int) -> str:
            names = self._arguments(args, kwargs).names
            return f"`{names[index]}`" if index < len(names) else "an array that it closes over"

        subject = f"`{name_of(self.function)}`"
        return execution.device_for(subject, graph, operands, describe, self.backend)

    def _program(
        self, signature: Signature, leaves: list[Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Program:
        if program := self.cache.find(signature, leaves):
            return program
        self.shared.release_if_held_by_owner()
        devices = [getattr(x, "placement", None) for x in leaves]
        wanted = next(filter(None, devices), self.backend or default_device())
        arguments = self._arguments(args, kwargs)
        return self.cache.trace(signature, arguments, is_for_cpu=str(wanted).startswith("cpu"))

    def _run(
        self, program: Program, device: Device | None, leaves: list[Any], operands: list[Array]
    ) -> list[Array]:
        """Run a program, and give the dispatcher a stub for later calls like this one."""
        if context.supervisor:  # It may need the arguments again, so they are not donated.
            return execution.run_on(device, program.staged.graph, operands)
        donated = program.signature.leaves_of(self.donated)
        if all(map(backend().reads_natively, leaves)) and not program.is_provisional:
            key = (device, *map(type, leaves))
            if key not in program.stubs:
                program.stubs[key] = stub = _stub(program, device, leaves, donated)
                self.cache.stubs.insert(0, stub)
        results = execution.run_on(device, program.staged.graph, operands, donated)
        if program.staged.graph.has_effects:
            self.cache.drop_broken_item_guards(program)
        return results


class _TransformCaller(_Caller):
    """Calls a transform of a jitted function, which needs no `jit` of its own to be right."""

    @entry_point
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if current_trace() is None and not is_debugging() and self._takes(args, kwargs):
            return super().__call__(*args, **kwargs)
        return self.function(*args, **kwargs)

    def _takes(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Return whether `jit` takes these arguments. If not, the transform's error is better."""
        try:
            for leaf in flatten_call(self.function, self.static, args, kwargs)[0]:
                to_array(leaf, borrow=True)
        except (TypeError, OverflowError):
            return False
        return True


def _stub(
    program: Program, device: Device | None, leaves: list[Any], donated: tuple[int, ...]
) -> Any:
    """Write the stub by which the dispatcher carries out later calls like this one."""
    staged = program.staged
    pattern = CallPattern(
        arguments=program.signature.structure,
        leaves=leaves,
        captures=staged.captures,
        guards=program.guards,
        matches_classes=program.numpy_leaves is not None,
        results=staged.out_tree,
        weak_results=staged.out_weak,
        result_class=Concrete if device is None else Committed,
    )
    if device is not None and execution.is_gpu(device):
        gpu = backend("gpu")
        function = gpu.caller(device, staged.graph, [*leaves, *staged.captures], donated)
        pattern = pattern._replace(result_class=gpu.GpuArray)
        return backend().function_stub(function, staged.graph.input_types, pattern)
    return backend().tree_stub(execution.executable(staged.graph, donated), donated, pattern)


def compiled(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Compile a function of ours even outside `jit`, with its keywords static.

    Samplers need this, since NumPy's `log` and ours differ in the last place.
    Each set of shapes gets a `jit` of its own: meeting many shapes is no cause for a warning.
    """

    variants = BoundedCache[Function](_MOST_VARIANTS)

    @functools.wraps(function)
    def call(*arrays: _Parameters.args, **static: _Parameters.kwargs) -> _Result:
        if context.in_python:
            with setting("in_python", False):
                return call(*arrays, **static)
        key = *[x.shape for x in tree.leaves(arrays)], *static.items()
        variant = variants.get(key, lambda: jit(functools.partial(function, **static)))
        result: _Result = variant(*arrays)
        return result

    return call
