"""Calling Python from a traced program: the host-call primitives, and `pure_callback`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tracer.core import tree
from tracer.core.array import Array
from tracer.core.dtypes import is_inexact
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import NumpyArray, Type
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import apply, current_trace, resumed, to_array
from tracer.transforms.arguments import Function, name_of, named_array, require_callable
from tracer.transforms.inspection import ShapeDtypeStruct
from tracer.transforms.vmap import ensure_batched, stacked_type

_SEQUENTIAL = (None, "sequential", "sequential_unrolled")
_VMAP_METHODS = (*_SEQUENTIAL, "expand_dims", "broadcast_all")
_OPERAND = object()
ARRAYS = (Array, np.ndarray, np.number, np.bool_)
NUMERIC = (*ARRAYS, int, float, complex)


def pure_callback(
    callback: Function,
    result_shape_dtypes: Any,
    *args: Any,
    vmap_method: str | None = None,
    **kwargs: Any,
) -> Any:
    """Return `callback(*args, **kwargs)`, called with NumPy arrays when the program runs.

    `result_shape_dtypes` is like its result, with a `ShapeDtypeStruct` or an array for each leaf.
    It must have no effects, since a call may be dropped, repeated or merged with an equal one.

    Under `vmap` it is called for each element in turn. With `vmap_method="expand_dims"` it is
    called once, with a new first axis on each argument, of size 1 on those that are not mapped;
    with `"broadcast_all"` those are broadcast to the full size.
    """
    require_callable("pure_callback", callback)
    if vmap_method not in _VMAP_METHODS:
        raise ValueError(f"`vmap_method` must be one of {_VMAP_METHODS}, got {vmap_method!r}.")
    likes, out_tree = tree.flatten(result_shape_dtypes)
    types = tuple(map(_described_type, likes))
    operands, flat = _wrap(callback, args, kwargs, NUMERIC)
    flat = replace(flat, out_tree=out_tree, types=types, vmap_method=vmap_method)
    return out_tree.unflatten(apply(_host_call, operands, {"callback": flat, "types": types}))


def host_effect(
    callback: Function, args: Sequence[Any], kwargs: dict[str, Any], kinds: tuple[type, ...]
) -> None:
    """Have `callback` called, for its effects alone, whenever the program gets here."""
    operands, flat = _wrap(callback, args, kwargs, kinds)
    apply(_host_effect, operands, {"callback": flat, "types": ()})


def _described_type(like: Any) -> Type:
    if isinstance(like, ShapeDtypeStruct):
        return like.type
    subject = "`pure_callback` cannot tell a result's type from `result_shape_dtypes`"
    return named_array(like, subject, "Use `ShapeDtypeStruct(shape, dtype)`.", borrow=True).type


@dataclass(frozen=True, repr=False)
class _Callback:
    """This makes a user's function one from flat NumPy arrays to a list with these `types`.

    Equal ones make equal graphs, so a loop outside `jit` is not compiled again for each call.
    """

    function: Function = field(compare=False)
    leaves: Sequence[Any] = field(compare=False)
    """These are the leaves of `(args, kwargs)`, where `_OPERAND` holds the place of an array."""
    identities: tuple[int, ...]
    structure: tree.TreeDef
    out_tree: tree.TreeDef | None = None
    """This is None if the result is to be dropped."""
    types: tuple[Type, ...] = ()
    vmap_method: str | None = None

    def __call__(self, *values: NumpyArray) -> list[NumpyArray]:
        if current_trace() is not None:  # The program is running to answer a `bool(x)`.
            with resumed(None):
                return self(*values)
        if self._takes_only_operands:
            result = self.function(*values)
        else:
            remaining = iter(values)
            leaves = [next(remaining) if leaf is _OPERAND else leaf for leaf in self.leaves]
            args, kwargs = self.structure.unflatten(leaves)
            result = self.function(*args, **kwargs)
        if self.out_tree is None:
            return []
        if self.out_tree.kind is None and isinstance(result, ARRAYS):
            return [self._checked(0, result)]
        leaves, structure = tree.flatten(result)
        if not structure.pairs_with(self.out_tree):
            raise TypeError(self._fault("a result with the structure", self.out_tree, structure))
        return [self._checked(index, leaf) for index, leaf in enumerate(leaves)]

    @functools.cached_property
    def _takes_only_operands(self) -> bool:
        """Return whether a call can skip walking trees, which would be half of its cost."""
        is_flat = self.structure == tree.structure((tuple(range(len(self.leaves))), {}))
        return is_flat and all(leaf is _OPERAND for leaf in self.leaves)

    def _checked(self, index: int, leaf: Any) -> NumpyArray:
        """Return a leaf of the result as a NumPy array, or raise if it has the wrong type."""
        shape, dtype = type = self.types[index]
        if isinstance(leaf, np.ndarray | np.generic) and (leaf.shape, leaf.dtype) == type:
            return np.asarray(leaf)
        assert self.out_tree is not None
        name = f"`result{tree.leaf_paths(self.out_tree)[index]}`"
        subject = f"The callback `{self}` gave no array for {name}"
        x = named_array(leaf, subject, f"Return a {type}.", borrow=True)
        may_convert = x.weak and (x.dtype.kind == "i" or dtype.kind in (x.dtype.kind, "c"))
        if x.shape != shape or (x.dtype != dtype and not may_convert):
            error = ShapeError if x.shape != shape else DTypeError
            raise error(self._fault(f"{name} as", type, x.type))
        return np.array(x.tolist() if x.weak else x, dtype).reshape(shape)

    def _fault(self, subject: str, expected: object, found: object) -> str:
        return (
            f"The callback `{self}` must give {subject} {expected}, got {found}.\n"
            "Make what it returns agree with `result_shape_dtypes`."
        )

    def __repr__(self) -> str:
        return name_of(self.function)


def _wrap(
    function: Function, args: Sequence[Any], kwargs: dict[str, Any], kinds: tuple[type, ...]
) -> tuple[list[Array], _Callback]:
    """Make operands of the leaves of these `kinds`. Others, such as strings, pass as they are."""
    leaves, structure = tree.flatten((tuple(args), kwargs))
    operands = []
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, kinds):
            operands.append(to_array(leaf, borrow=True))
            leaves[index] = _OPERAND
    return operands, _Callback(function, leaves, tuple(map(id, [function, *leaves])), structure)


@dataclass(frozen=True, repr=False)
class _SequentialBatch:
    """This callback calls another for each example along the first axis."""

    callback: Function
    size: int
    batched: tuple[bool, ...]
    types: tuple[Type, ...]

    def __call__(self, *values: NumpyArray) -> list[NumpyArray]:
        results = [np.empty(*type) for type in self.types]
        for index in range(self.size):
            pairs = zip(values, self.batched, strict=True)
            found = self.callback(*[np.array(x[index] if has_axis else x) for x, has_axis in pairs])
            for result, value in zip(results, found, strict=True):
                result[index] = value
        return results

    def __repr__(self) -> str:
        return f"vmap({self.callback})"


def _evaluate(*values: NumpyArray, callback: Function, types: Sequence[Type]) -> list[NumpyArray]:
    # The callback may keep what it is given and what it gives, and write to either.
    return [np.array(result, order="C") for result in callback(*[x.copy() for x in values])]


def _primitive(name: str, *, has_effects: bool) -> Primitive:
    """Define a primitive that calls the host, with its JVP and batching rules."""

    def jvp(
        primals: Sequence[Array], tangents: object, callback: Function, types: tuple[Type, ...]
    ) -> tuple[list[Array], list[None]]:
        if any(is_inexact(type.dtype) for type in types):
            raise TypeError(
                f"The callback `{callback}` has no derivative, since it is not traced.\n"
                "Give it one with `custom_jvp` or `custom_vjp`, or call `lax.stop_gradient` on "
                "its arguments."
            )
        params = {"callback": callback, "types": types}
        return apply(primitive, primals, params), [None] * len(types)

    def batch(
        operands: Sequence[Array], batched: Sequence[bool], callback: Any, types: tuple[Type, ...]
    ) -> tuple[list[Array], list[bool]]:
        size = operands[batched.index(True)].shape[0]
        types = tuple(stacked_type(type, size) for type in types)
        if isinstance(callback, _SequentialBatch) or callback.vmap_method in _SEQUENTIAL:
            callback = _SequentialBatch(callback, size, tuple(batched), types)
        else:
            count = size if callback.vmap_method == "broadcast_all" else 1
            operands = [
                ensure_batched(*pair, count) for pair in zip(operands, batched, strict=True)
            ]
            callback = replace(callback, types=types)
        params = {"callback": callback, "types": types}
        return apply(primitive, operands, params), [True] * len(types)

    primitive = Primitive(
        name,
        lambda *operands, callback, types: types,
        _evaluate,
        kind=Kind.EXTERNAL,
        jvp=jvp,
        batch=batch,
        multiple_results=True,
        has_effects=has_effects,
    )
    return primitive


_host_call = _primitive("host_call", has_effects=False)
_host_effect = _primitive("host_effect", has_effects=True)
