"""`einsum`: diagonals and sums within each operand, and then one `dot` node for each pair."""

import functools
import math
import re
import string
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array, Concrete
from tracer.core.errors import ShapeError
from tracer.core.graph import Shape
from tracer.core.locking import imported
from tracer.core.precision import PrecisionLike, allows_tf32
from tracer.numpy.arguments import integers, refuse_out
from tracer.numpy.joining import common_arrays
from tracer.numpy.matrices import diagonal
from tracer.numpy.products import contract
from tracer.numpy.reductions import sum as total
from tracer.primitives.type_rules import eager_value

__all__ = ["einsum"]

# A letter's label is its code point. The axes under `...` count down from -1, the last first.
Labels = tuple[int, ...]

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
# Up to this many terms NumPy's own plain loop is done before products could be arranged.
_FEW_TERMS = 4096


class _Term(NamedTuple):
    array: Array
    labels: Labels


def einsum(
    *operands: Any,
    out: None = None,
    dtype: Any = None,
    optimize: Any = "auto",
    precision: PrecisionLike = None,
) -> Array:
    """Sums of products in Einstein's notation, as in `einsum("ij,jk->ik", a, b)`.

    Three or more operands are multiplied in the order that opt_einsum finds. `optimize` may name
    one of its strategies, or give the order as `numpy.einsum_path` does.
    """
    refuse_out("einsum", out)
    tf32 = allows_tf32(precision)
    subscripts, *given = operands if operands and type(operands[0]) is str else _spelt(operands)
    arrays = common_arrays("einsum", given, dtype)
    inputs, output, sizes = _parse(subscripts, *[x.shape for x in arrays])
    values: list[Any] = [eager_value(x) for x in arrays]
    if math.prod(sizes.values()) <= _FEW_TERMS and not [x for x in values if x is None]:
        return Concrete(np.asarray(np.einsum(subscripts, *values)), arrays[0].weak)
    terms = [_distinct(x, labels, sizes) for x, labels in zip(arrays, inputs, strict=True)]

    for step in _order(terms, output, sizes, optimize):
        first, *others = [terms.pop(position) for position in sorted(step, reverse=True)][::-1]
        while others:
            second = others.pop(0)
            needed = dict.fromkeys(output)
            needed |= dict.fromkeys(label for term in terms + others for label in term.labels)
            first = _product(first, second, needed, tf32)
        terms.append(first)
    ((x, labels),) = [_summed(term, output) for term in terms]
    return prim.transpose(x, [labels.index(label) for label in output])


def _spelt(operands: Sequence[Any]) -> list[Any]:
    """The form `einsum(a, [0, 1], b, [1, 2], [0, 2])`, as subscripts and then the arrays."""

    def letter(item: Any) -> str:
        if item is not ... and not 0 <= integers(item)[0] < len(_LETTERS):
            raise ValueError(f"einsum needs labels from 0 to {len(_LETTERS) - 1}, got {item}.")
        return "..." if item is ... else _LETTERS[item]

    subscripts = ",".join("".join(map(letter, labels)) for labels in operands[1::2])
    if len(operands) % 2:
        subscripts += "->" + "".join(map(letter, operands[-1]))
    return [subscripts, *operands[:-1:2]]


def _letters(term: str) -> tuple[Labels, bool, Labels]:
    """The labels before and after the ellipsis of one array's subscripts, and if there is one."""
    match = _TERM.fullmatch(term)
    if match is None:
        raise ValueError(f"einsum needs letters and at most one '...' for an array, got {term!r}.")
    return tuple(map(ord, match[1])), bool(match[2]), tuple(map(ord, match[3]))


@functools.lru_cache(maxsize=1024)
def _parse(subscripts: str, *shapes: Shape) -> tuple[list[Labels], Labels, dict[int, int]]:
    """The labels of the operands, those of the result, and the size of each label."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise ValueError(
            f"einsum needs subscripts for each array, got {subscripts!r} for {len(shapes)} arrays."
        )
    inputs = []
    sizes: dict[int, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        before, has_ellipsis, after = _letters(term)
        spare = len(shape) - len(before + after)
        if spare < 0 or (spare and not has_ellipsis):
            raise ShapeError(f"einsum needs a letter for each axis, got {term!r} for {shape}.")
        inputs.append((*before, *range(-spare, 0), *after))
        for label, size in zip(inputs[-1], shape, strict=True):
            known = sizes.get(label, 1)
            if size != shape[inputs[-1].index(label)] or len({1, known, size}) > 2:
                raise ShapeError(
                    f"einsum needs one size for {chr(label) if label > 0 else '...'!r} in "
                    f"{subscripts!r}, got the shapes {', '.join(map(str, shapes))}."
                )
            sizes[label] = size if known == 1 else known

    batch = tuple(sorted(label for label in sizes if label < 0))
    if not arrow:
        lone = sorted(label for label in sizes if label > 0 and left.count(chr(label)) == 1)
        return inputs, (*batch, *lone), sizes
    before, has_ellipsis, after = _letters(right)
    output = before + batch + after
    if len(sizes.keys() & output) < len(output) or (batch and not has_ellipsis):
        raise ValueError(
            "einsum needs a result whose letters are distinct and belong to some array, with '...' "
            f"if that stands for any axes, got {subscripts!r}."
        )
    return inputs, output, sizes


def _distinct(x: Array, labels: Labels, sizes: dict[int, int]) -> _Term:
    """An operand with one axis for each label, and without the axes that it broadcasts."""
    if 1 in x.shape:
        labels = tuple(label for label, n in zip(labels, x.shape, strict=True) if n == sizes[label])
        x = prim.reshape(x, [sizes[label] for label in labels])
    while len(set(labels)) < len(labels):
        repeated = max(labels, key=labels.count)
        pair = [axis for axis, label in enumerate(labels) if label == repeated][:2]
        x = diagonal(x, 0, *pair)
        labels = (*[label for axis, label in enumerate(labels) if axis not in pair], repeated)
    return _Term(x, labels)


def _summed(term: _Term, needed: Collection[int]) -> _Term:
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    if not axes:
        return term
    kept = tuple(label for label in labels if label in needed)
    return _Term(total(x, axes, x.dtype).with_weak(x.weak), kept)


def _product(a: _Term, b: _Term, needed: Collection[int], tf32: bool) -> _Term:
    a, b = _summed(a, {*needed, *b.labels}), _summed(b, {*needed, *a.labels})
    labels = tuple(label for label in needed if label in a.labels or label in b.labels)
    return _Term(contract(a.array, b.array, a.labels, b.labels, labels, tf32=tf32), labels)


def _order(
    terms: list[_Term], output: Labels, sizes: dict[int, int], optimize: Any
) -> Sequence[Sequence[int]]:
    """The positions of the terms that each step takes. Their product goes last in the list."""
    if len(terms) <= 2:
        return [range(len(terms))]
    if isinstance(optimize, list | tuple):
        strategy: Any = tuple(tuple(step) for step in optimize if step != "einsum_path")
    else:
        strategy = optimize if isinstance(optimize, str) else "auto"
    return _search(tuple(term.labels for term in terms), output, tuple(sizes.items()), strategy)


@functools.lru_cache(maxsize=1024)
def _search(
    inputs: tuple[Labels, ...], output: Labels, sizes: tuple[tuple[int, int], ...], strategy: Any
) -> Sequence[Sequence[int]]:
    library, size_of = imported("opt_einsum"), dict(sizes)
    symbols = {label: library.get_symbol(number) for number, label in enumerate(size_of)}
    *terms, result = ("".join(map(symbols.__getitem__, group)) for group in (*inputs, output))
    shapes = [tuple(max(size_of[label], 1) for label in group) for group in inputs]
    subscripts = f"{','.join(terms)}->{result}"
    return list(library.contract_path(subscripts, *shapes, shapes=True, optimize=strategy)[0])
