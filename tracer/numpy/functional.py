"""Functional programming: mapping a function over axes that it does not know of, with `vmap`."""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.core.graph import Shape
from tracer.numpy.arguments import ShapeLike, checked_axis, integers
from tracer.numpy.manipulation import broadcast_arrays, expand_dims, moveaxis
from tracer.numpy.promotion import ArrayLike, converted, operand
from tracer.transforms.arguments import Transformed
from tracer.transforms.vmap import vmap

__all__ = ["apply_along_axis", "apply_over_axes", "vectorize"]


Function = Callable[..., Any]
Core = list[str]
"""The names of the last axes of an argument or a result, which the function itself sees."""

_SIDE = r"\((\w+(,\w+)*)?\)(,\((\w+(,\w+)*)?\))*"


def _parse(signature: str) -> list[list[Core]]:
    text = "".join(signature.split())
    if not re.fullmatch(f"{_SIDE}->{_SIDE}", text):
        raise ValueError(
            f'vectorize needs a signature such as "(m,n),(n)->(m)", got {signature!r}.'
        )
    return [
        [re.findall(r"\w+", core) for core in re.findall(r"\(.*?\)", side)]
        for side in text.split("->")
    ]


def _leading_shapes(
    subject: str, arrays: list[Array], cores: list[Core], sizes: dict[str, int]
) -> list[Shape]:
    """Return the shapes before the core axes, whose sizes must agree with `sizes`, and join it."""
    fits = len(arrays) == len(cores) and all(
        x.ndim >= len(core)
        and all(
            sizes.setdefault(name, int(name) if name.isdigit() else size) == size
            for name, size in zip(core, x.shape[x.ndim - len(core) :], strict=True)
        )
        for x, core in zip(arrays, cores, strict=True)
    )
    if not fits:
        raise ShapeError(
            f"vectorize needs {subject} whose last axes are {cores}, with the sizes {sizes}, got "
            f"{[x.type for x in arrays]}."
        )
    return [x.shape[: x.ndim - len(core)] for x, core in zip(arrays, cores, strict=True)]


def _over_leading_axes(function: Function, arrays: list[Array], leading: list[Shape]) -> Any:
    """Call `function` for each index of the shape to which `leading` broadcast."""
    shape = broadcast_arrays(*[prim.full(own, 0, dtypes.BOOL) for own in leading])[0].shape
    padded = [(1,) * (len(shape) - len(own)) + own for own in leading]
    for axis, size in reversed(list(enumerate(shape))):
        function = vmap(function, tuple(0 if own[axis] == size else None for own in padded))
    operands = []
    for x, own, full in zip(arrays, leading, padded, strict=True):
        mapped = [size for size, wanted in zip(full, shape, strict=True) if size == wanted]
        operands.append(prim.reshape(x, (*mapped, *x.shape[len(own) :])))
    return function(*operands)


def vectorize(
    pyfunc: Function | None = None,
    otypes: Any = None,
    *,
    excluded: Collection[int | str] = (),
    signature: str | None = None,
) -> Function:
    """Return `pyfunc` mapped over the broadcast axes of its arguments, by tracing it once.

    It takes and gives scalars, unless a `signature` such as "(m,n),(n)->(m)" names its last axes.
    The arguments whose positions or keywords are `excluded` are passed as they are.
    """
    decorate = functools.partial(vectorize, otypes=otypes, excluded=excluded, signature=signature)
    if pyfunc is None:
        return decorate
    inputs, outputs = _parse(signature) if signature is not None else ([], [])

    def vectorized(*args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        keys = [key for key, value in given.items() if key not in excluded and value is not None]
        arrays = [operand(given[key]) for key in keys]
        sizes: dict[str, int] = {}
        leading = _leading_shapes("arguments", arrays, inputs or [[]] * len(arrays), sizes)

        def call(*elements: Array) -> Any:
            values = given | dict(zip(keys, elements, strict=True))
            result = pyfunc(*[values.pop(position) for position in range(len(args))], **values)
            results = list(map(operand, result if isinstance(result, tuple) else [result]))
            if any(_leading_shapes("results", results, outputs or [[]] * len(results), sizes)):
                raise ShapeError(
                    f"vectorize got the results {[x.type for x in results]}, which have more axes "
                    "than its `signature` names.\nName them, as in `signature='()->(n)'`."
                )
            if otypes is not None:
                results = [
                    converted(x, dtypes.canonical(to))
                    for x, to in zip(results, otypes, strict=True)
                ]
            return tuple(results) if isinstance(result, tuple) else results[0]

        return _over_leading_axes(call, arrays, leading) if arrays else call()

    return Transformed(vectorized, pyfunc, (decorate, (pyfunc,)))


def apply_along_axis(
    func1d: Function, axis: int, arr: ArrayLike, *args: Any, **kwargs: Any
) -> Array:
    """Return `func1d` of each line of `arr` along `axis`, with its result's axes in that place."""
    x = operand(arr)
    axis = checked_axis("apply_along_axis", axis, x.ndim)
    lines = moveaxis(x, axis, -1)
    result: Array = _over_leading_axes(
        lambda line: operand(func1d(line, *args, **kwargs)), [lines], [lines.shape[:-1]]
    )
    new_axes = range(x.ndim - 1, result.ndim)
    return moveaxis(result, new_axes, range(axis, axis + len(new_axes)))


def apply_over_axes(func: Callable[[Array, int], Any], a: ArrayLike, axes: ShapeLike) -> Array:
    """Apply `func(a, axis)` for each of `axes` in turn. A dropped axis comes back with size 1."""
    x = operand(a)
    for axis in [checked_axis("apply_over_axes", axis, x.ndim) for axis in integers(axes)]:
        result = operand(func(x, axis))
        if x.ndim - result.ndim not in (0, 1):
            raise ShapeError(
                f"apply_over_axes needs a function that drops one axis at most, got {result.type} "
                f"from {x.type}."
            )
        x = result if result.ndim == x.ndim else expand_dims(result, axis)
    return x
