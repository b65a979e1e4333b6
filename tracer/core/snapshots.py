"""The copies that a trace takes of NumPy arrays, whose owners may write to them at any time.

A snapshot is normally a constant of the graph. Under `jit`, one of a large array, or of a part of
one, is *lent* instead: it is captured as an input, so that the program can read the original.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracer.core.dtypes import DType
from tracer.core.graph import NumpyArray

SMALLEST_LENT_BYTES = 256 << 10
"""A smaller array is compared whole in every call, which takes some microseconds at most."""


@dataclass(eq=False)
class Loan:
    """A lent snapshot, and where in its owner's memory the original lies."""

    values: NumpyArray
    owner: weakref.ref[NumpyArray]
    """This is weak, since a temporary's survival would make it look like the user's state."""
    address: int
    strides: tuple[int, ...]
    is_folded: bool = False
    """Whether the trace has used the values themselves, which must then be a constant."""


LOANS: dict[int, Loan] = {}
"""The loans of all open traces, by the id of the snapshot."""


class Snapshots:
    """The snapshots of a trace and of the traces within it."""

    def __init__(self) -> None:
        self.loans: dict[int, Loan] = {}
        self._copies: dict[Hashable, NumpyArray] = {}
        self._volatile: Collection[int] | None = None

    @contextmanager
    def lending(self, volatile: Collection[int] | None) -> Iterator[None]:
        """Lend large arrays, and those whose owners have these ids. With None, lend nothing."""
        self._volatile = volatile
        try:
            yield
        finally:
            self._volatile = None
            for key in self.loans:
                del LOANS[key]

    def take(self, value: NumpyArray, dtype: DType) -> NumpyArray:
        """Return a private copy of `value`, which its uses share for as long as it is unchanged."""
        owner, volatile = owner_of(value), self._volatile
        is_lent = volatile is not None and value.dtype == dtype
        is_lent = is_lent and (owner.nbytes >= SMALLEST_LENT_BYTES or id(owner) in (volatile or ()))
        key = (value.ctypes.data, value.shape, value.strides) if is_lent else id(value)
        copy = self._copies.get(key)
        if copy is None or not have_same_bits(copy, value):
            copy = self._copies[key] = np.array(value, dtype=dtype, order="C")
            if is_lent:
                loan = Loan(copy, weakref.ref(owner), value.ctypes.data, value.strides)
                self.loans[id(copy)] = LOANS[id(copy)] = loan
        return copy

    def loan_of(self, array: Any) -> Loan | None:
        """Return the loan of an `Array`'s values, for as long as this is lending."""
        return None if self._volatile is None else self.loans.get(id(getattr(array, "value", None)))


def owner_of(array: NumpyArray) -> NumpyArray:
    """Return the outermost array of which `array` is a view, or else `array` itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def have_same_bits(a: NumpyArray, b: NumpyArray) -> bool:
    bits = f"u{a.itemsize}"
    return a.dtype == b.dtype and np.array_equal(a.view(bits), b.view(bits))
