"""What a transform takes and gives: a call's arguments as named leaves, and a new function."""

import dataclasses
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any

from tracer.core import tree
from tracer.core.array import Array
from tracer.core.errors import ConcretizationError
from tracer.core.tracing import to_array

Function = Callable[..., Any]


class Arguments:
    """This holds a pending call `function(*args, **kwargs)`, with some arguments to trace.

    `traced` lists their positions and keywords: by default, every position and then every keyword
    in sorted order. `leaves` are theirs in that order, and `names` spell each as the user would,
    as in `params['w']`. The other arguments reach the function untouched.
    """

    def __init__(
        self,
        transform: str,
        function: Function,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        traced: Sequence[int | str] | None = None,
    ) -> None:
        require_callable(transform, function)
        self.transform, self.function, self._count = transform, function, len(args)
        self._given: dict[Any, Any] = dict(enumerate(args), **kwargs)
        self._traced = [*range(len(args)), *sorted(kwargs)] if traced is None else traced
        self.leaves, self.tree = tree.flatten(tuple(map(self._given.get, self._traced)))
        positional = _positional_names(function, len(args))
        self.names = [
            (key if isinstance(key, str) else positional[key]) + path
            for key, structure in zip(self._traced, self.tree.children, strict=True)
            for path in tree.leaf_paths(structure)
        ]

    def array(self, index: int, *, borrow: bool = False) -> Array:
        """Return leaf `index` as an array, or raise an error that names it."""
        if isinstance(leaf := self.leaves[index], Array):
            return leaf.with_weak(leaf.weak)  # A `NumpyTracer` gives its present value.
        return named_array(
            leaf,
            f"`{self.transform}` cannot trace the argument `{self.names[index]}`",
            "Close over it instead, or under `jit` list it in `static_argnums`.",
            borrow=borrow,
        )

    def arrays(self) -> list[Array]:
        return [self.array(index) for index in range(len(self.leaves))]

    def call(self, leaves: Sequence[Any], function: Function | None = None) -> Any:
        """Call the function, or another like it, with these in place of `self.leaves`."""
        given = self._given.copy()
        given.update(zip(self._traced, self.tree.unflatten(leaves), strict=True))
        args = [given.pop(position) for position in range(self._count)]
        try:
            return (function or self.function)(*args, **given)
        except ValueError as error:
            # NumPy hides our error behind "setting an array element with a sequence".
            if isinstance(error.__cause__, ConcretizationError) and "array element" in str(error):
                raise ConcretizationError(
                    "A NumPy array cannot hold a traced value, so none can be assigned to it.\n"
                    "Make the array with `tracer.numpy`, and write `a = a.at[i].set(value)`."
                ).with_traceback(error.__traceback__) from None
            raise


def named_array(value: Any, subject: str, advice: str, *, borrow: bool = False) -> Array:
    """Call `to_array`, with errors that begin with `subject` and end in `advice`."""
    try:
        return to_array(value, borrow=borrow)
    except (TypeError, OverflowError) as error:
        if dataclasses.is_dataclass(value):
            advice = "Make its class a pytree with `tracer.tree_util.register_dataclass`."
        fault, _, own_advice = str(error).partition("\n")
        advice = advice if type(error) is TypeError else own_advice or advice
        raise type(error)(f"{subject}. {fault}\n{advice}") from None


def _positional_names(function: Function, count: int) -> list[str]:
    plain, bound = function, 0
    if type(plain) is MethodType:
        plain, bound = plain.__func__, 1
    if type(plain) is FunctionType and not vars(plain):  # `inspect` is many times slower.
        code = plain.__code__
        if bound + count <= code.co_argcount:
            return list(code.co_varnames[bound : code.co_argcount])
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return names + [f"{rest}[{index}]" for index in range(count - len(names))]


def snapshot(option: Any) -> Any:
    """Copy an option's lists and dicts, so that a transform's meaning is fixed when it is made."""
    return option if type(option) is int else tree.map(lambda leaf: leaf, option)


def keeping_jit(function: Function, transformed: Function, *options: Any) -> Function:
    """Return `transformed`, which these options made of `function`, jitted if that is.

    Programs are shared between equal options, so none of those may change: see `snapshot`.
    """
    compile = getattr(type(function), "_compile_transformed", None)
    return compile(function, transformed, options) if compile else transformed


def require_callable(transform: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(
            f"`{transform}` needs a function, got {type(function).__name__}.\n"
            "Pass the function itself, as `f` or `lambda ...: ...`, and not its result, `f(x)`."
        )


def checked_positions(option: str, argnums: int | Sequence[int]) -> list[int]:
    try:
        return list(map(operator.index, argnums if isinstance(argnums, Sequence) else [argnums]))
    except TypeError:
        raise TypeError(
            f"`{option}` must be an integer or integers, got {argnums!r:.60}.\n"
            "It numbers the arguments from 0. Pass their values to the function that comes back."
        ) from None


def positions(option: str, argnums: int | Sequence[int], count: int) -> list[int]:
    """Return the positions that an option such as `argnums` picks from `count` arguments."""
    if type(argnums) is int and 0 <= argnums < count:
        return [argnums]
    numbers = checked_positions(option, argnums)
    if not all(-count <= number < count for number in numbers):
        raise TypeError(
            f"`{option}` is {argnums}, but the call has {count} positional argument(s).\n"
            "Pass those arguments by position, not by keyword."
        )
    numbers = [number % count for number in numbers]
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"`{option}` must name each argument once, got {argnums}.")
    return numbers


def all_but(static: Sequence[int], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the positions and keywords of the arguments that are not `static`."""
    return [index for index in range(len(args)) if index not in static] + [*sorted(kwargs)]


def name_of(function: Function) -> str:
    inner = getattr(function, "func", function)  # A partial has no name of its own.
    return getattr(inner, "__name__", type(inner).__name__)


Recipe = tuple[Any, ...]
"""`__reduce__` gives a function that makes an object, its arguments, and perhaps a state."""


class Transformed:
    """This is the function that a transform makes of `fun`. Unlike a closure, it pickles."""

    # With `__call__` in a slot, a call takes no further Python frame.
    __slots__ = ("__call__", "__dict__", "__weakref__", "recipe")
    __call__: Function

    def __init__(self, call: Function, fun: Function, recipe: Recipe) -> None:
        functools.update_wrapper(self, fun, updated=())
        self.__call__, self.recipe = call, recipe

    def __get__(self, instance: Any, owner: type | None = None) -> Function:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | Recipe:
        return name_for_pickling(self) or self.recipe

    def __deepcopy__(self, memo: object) -> "Transformed":
        return self

    def __repr__(self) -> str:
        return f"<transformed {vars(self)['__wrapped__']!r}>"


def name_for_pickling(wrapper: Any) -> str | None:
    """Give the name by which the caller, a `__reduce__` method, is to have `wrapper` pickled.

    A wrapper that has taken its function's place, as a decorator's does, must go by name, since
    `pickle` can no longer find that function. But cloudpickle sends the functions of some modules
    by value, because its reader cannot import them, and there the wrapper has to go by value too.
    """
    pickler = sys._getframe(2).f_globals  # Nothing else tells `__reduce__` who is asking.
    if "cloudpickle" in pickler.get("__name__", "").split("."):
        by_value = {"__main__", *pickler.get("list_registry_pickle_by_value", set)()}
        if any(f"{wrapper.__module__}.".startswith(f"{name}.") for name in by_value):
            return None
    try:
        name: str = wrapper.__qualname__
        found = operator.attrgetter(name)(sys.modules[wrapper.__module__])
    except (AttributeError, KeyError):
        return None
    return name if found is wrapper else None
