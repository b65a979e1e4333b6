"""What `jit(f).lower(*args).compile()` gives: one call's program, compiled ahead of time."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tracer.core import tree
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import Type
from tracer.core.tracing import to_array
from tracer.jit.lowered import Lowered
from tracer.jit.signature import Selection, Signature, Static
from tracer.transforms.arguments import Function, name_of
from tracer.transforms.inspection import ShapeDtypeStruct


class MemoryAnalysis(NamedTuple):
    """These are the figures of `Lowered.memory`, by their names in JAX."""

    argument_size_in_bytes: int
    output_size_in_bytes: int
    temp_size_in_bytes: int


class Compiled:
    """This takes the traced arguments of the call that was lowered, and no static ones."""

    # With `__call__` in a slot, a call takes no further Python frame.
    __slots__ = ("__call__", "_lowered")
    __call__: Function

    def __init__(self, function: Function, lowered: Lowered) -> None:
        self.__call__, self._lowered = function, lowered

    def as_text(self) -> str:
        """Return the kernels."""
        return self._lowered.kernels()

    def memory_analysis(self) -> MemoryAnalysis:
        """Return the bytes that one call needs."""
        memory = self._lowered.memory()
        return MemoryAnalysis(memory.arguments, memory.results, memory.temporaries)


class Specialised:
    """This is `function` with a signature's static arguments, which refuses other signatures.

    It is meant to be jitted, so that only a call with a new signature pays for the check.
    """

    def __init__(self, function: Function, signature: Signature) -> None:
        self.function, self.__name__ = function, name_of(function)
        described = [ShapeDtypeStruct(*type, weak) for type, weak in signature.leaves]
        self._all_args, all_kwargs = signature.structure.unflatten(described)
        self._static = {name: x.value for name, x in all_kwargs.items() if isinstance(x, Static)}
        self.args = tuple(x for x in self._all_args if not isinstance(x, Static))
        self.kwargs = {name: x for name, x in all_kwargs.items() if name not in self._static}

    def renumbered(self, selection: Selection) -> Selection:
        """Return the selection with its positions counted among the traced arguments alone."""
        count = len(self._all_args)
        traced = [i for i, x in enumerate(self._all_args) if not isinstance(x, Static)]
        chosen = [new for new, old in enumerate(traced) if selection.has(old, count)]
        return Selection(frozenset(chosen), selection.names)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given, structure = tree.flatten((args, kwargs))
        described, expected = tree.flatten((self.args, self.kwargs))
        subject = f"`{self.__name__}` was compiled for"
        advice = "Leave out static arguments. For other types, call the jitted function itself."
        if not structure.pairs_with(expected):
            raise TypeError(f"{subject} the arguments {expected}, got {structure}.\n{advice}")
        found: list[Type] = [to_array(x).type for x in given]
        if found != (types := [x.type for x in described]):
            fit = [x.shape for x in found] == [x.shape for x in types]
            error: Callable[[str], Exception] = DTypeError if fit else ShapeError
            raise error(f"{subject} arrays of the types {types}, got {found}.\n{advice}")
        rest = iter(args)
        whole = [x.value if isinstance(x, Static) else next(rest) for x in self._all_args]
        return self.function(*whole, **kwargs, **self._static)
