"""The arguments on which a row of the table is checked: listed ones, and those that are drawn.

TRACER_TEST_EXAMPLES=200 draws that many for each row, and leaves no listed case uncompiled.
"""

import functools
import itertools
import os
import zlib
from typing import NamedTuple

import numpy as np
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from tracer.core import dtypes

EXAMPLES = int(os.environ.get("TRACER_TEST_EXAMPLES") or 0)
_QUICK_EXAMPLES = 8
# The first is where Hypothesis starts. 17 is past the widest vector of floats.
_SIZES = (2, 0, 1, 3, 4, 5, 8, 17)
_MOST_ELEMENTS = 1000


class Case(NamedTuple):
    args: list
    options: dict
    """Keywords for the row's function."""

    def __repr__(self):
        types = ", ".join(f"{x.dtype}{list(x.shape)}" for x in self.args)
        return f"Case({types}, {self.options})"


def dtypes_of(row):
    return [dtype for dtype in dtypes.SUPPORTED if dtype.kind in row.kinds]


def _number_of(row):
    return zlib.crc32(row.name.encode())


def ordinary(row, shapes, dtype, rng):
    low, high = row.domain
    if dtype.kind == "b":
        return [np.asarray(rng.random(shape) < 0.5) for shape in shapes]
    if dtype.kind == "c":
        parts = (ordinary(row, shapes, dtypes.real_of(dtype), rng) for _ in range(2))
        return [np.asarray(re + 1j * im, dtype) for re, im in zip(*parts, strict=True)]
    if dtype.kind == "u":
        low = max(low, 0)
    return [np.asarray(rng.uniform(low, high, shape)).astype(dtype) for shape in shapes]


def special_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        sizes = [0, limits.smallest_subnormal, limits.tiny, 1e-20, 0.1, 0.5, 1, 1.5, 2, 2.5, 3]
        sizes += [20, 88, 100, 709, 1000, 2**31, 1e22, limits.max, np.inf]
        return np.array([np.nan, *sizes, *[-float(size) for size in sizes]], dtype)
    limits = np.iinfo(dtype)
    values = [limits.min, limits.min + 1, limits.max - 1, limits.max, limits.bits - 1, limits.bits]
    return np.array(values + [n for n in (-7, -2, -1, 0, 1, 2, 5, 7) if n >= limits.min], dtype)


def _special(row, dtype, rng, sign):
    if row.elementwise:
        combinations = itertools.product(special_values(dtype), repeat=len(row.shapes[0]))
        return [np.array(column) for column in zip(*combinations, strict=True)]
    # Huge finite floats are left out, since whether their sum overflows depends on its order.
    rare = [np.nan, np.inf, -np.inf, -0.0] if dtype.kind == "f" else special_values(dtype)
    if sign:
        rare = [x for x in rare if int(x) * sign >= 0]
    args = ordinary(row, row.shapes[0], dtype, rng)
    return [
        np.where(rng.random(x.shape) < 0.05, rng.choice(rare, x.shape), x).astype(dtype)
        for x in args
    ]


def _of_dtype(row, dtype):
    """A case of ordinary values for each shape, and those of special values."""
    rng = np.random.default_rng(0)
    shapes = row.shapes if dtype.kind == "f" else row.shapes[:2]
    plain = [Case(ordinary(row, case, dtype, rng), {}) for case in shapes]
    # Where extreme integers cancel in a mean, what is left depends on the order of the terms.
    signs = (-1, 1) if row.name.startswith("mean") and dtype == np.int64 else (0,)
    return plain, [Case(_special(row, dtype, rng, sign), {}) for sign in signs if row.special]


def first_case(row):
    return _of_dtype(row, dtypes_of(row)[-1])[0][0]


def listed(row):
    return [case for dtype in dtypes_of(row) for part in _of_dtype(row, dtype) for case in part]


def to_compile(row, backend):
    """Lists of cases of the same types. Each list costs a compile, so few repeat a shape or dtype.

    Every listed shape comes in some dtype, and the first in every kind of dtype. Since rows differ
    in what they choose, each primitive still meets every dtype in many shapes.
    """
    if EXAMPLES:
        return [[case] for case in listed(row)]
    turn, chosen = _number_of(row), []
    cases = {dtype: _of_dtype(row, dtype) for dtype in dtypes_of(row)}
    for kind in row.kinds:
        widths = [dtype for dtype in cases if dtype.kind == kind]
        # Only elementwise code differs much between the widths of an integer.
        count = len(widths) if kind == "f" or row.elementwise else 2 if backend == "cpu" else 1
        for dtype in (2 * widths)[turn % len(widths) :][: min(count, len(widths))]:
            (plain, *_), special = cases[dtype]
            chosen.append(_of_one_shape(plain, special) if row.elementwise else [plain, *special])

    for index in range(0 if row.elementwise else 1, len(row.shapes)):
        able = [plain[index] for plain, _ in cases.values() if index < len(plain)]
        chosen += [[able[(turn + index) % len(able)]]] if able else []
    return chosen


def _of_one_shape(plain, special):
    """Cases of an elementwise row, joined end to end."""
    columns = zip(np.broadcast_arrays(*plain.args), *[case.args for case in special], strict=True)
    return [Case([np.concatenate(column, axis=None) for column in columns], {})]


@st.composite
def _broadcastable(draw, row, sizes):
    count = len(row.shapes[0])
    pattern = mutually_broadcastable_shapes(num_shapes=count, max_dims=3, max_side=2)
    shapes, new = draw(pattern).input_shapes, [draw(sizes) for _ in range(3)]
    return [tuple(1 if n == 1 else new[i - len(s)] for i, n in enumerate(s)) for s in shapes], {}


@st.composite
def _with_axes(draw, row, sizes):
    ndim = draw(st.sampled_from((2, 0, 1, 3, 4)))
    new, old = tuple(draw(sizes) for _ in range(ndim)), row.shapes[0]
    shapes = [new if shape == old[0] else shape for shape in old]
    if not ndim:
        return shapes, {}
    axes = st.sampled_from(range(-ndim, ndim + 1))  # The last is out of range.
    if row.axis == "several":
        axes |= st.lists(axes, unique_by=lambda axis: axis % ndim).map(tuple) | st.none()
    return shapes, {"axis": draw(axes)}


@st.composite
def _resized(draw, row, sizes):
    shapes = draw(st.sampled_from(row.shapes))
    if row.least is None:
        return shapes, {}
    new = {size: draw(sizes) for size in sorted(set().union(*shapes) - {1})}
    return [tuple(new.get(size, 1) for size in shape) for shape in shapes], {}


@functools.cache
def drawn(row):
    """Cases that Hypothesis draws, which the reference may refuse. The plainest come last."""
    if not row.shapes[0]:
        return []
    sizes = st.sampled_from([size for size in _SIZES if size >= (row.least or 0)])
    shapes = _broadcastable if row.elementwise else _with_axes if row.axis else _resized
    shapes = _resized if row.least is None else shapes
    rng, found = np.random.default_rng(_number_of(row)), []

    @seed(_number_of(row))
    @settings(max_examples=EXAMPLES or _QUICK_EXAMPLES)
    @given(shapes(row, sizes), st.sampled_from(dtypes_of(row)[::-1]))
    def collect(example, dtype):
        if all(np.prod(shape) <= _MOST_ELEMENTS for shape in example[0]):
            found.append(Case(ordinary(row, example[0], dtype, rng), example[1]))

    collect()
    return found[::-1]
