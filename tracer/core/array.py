"""`Array`, the immutable value that users hold; its kinds in memory; and snapshots of NumPy's."""

from __future__ import annotations

import math
import operator
import sys
import weakref
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tracer.core.devices import CPU, Device, backend
from tracer.core.dtypes import DType
from tracer.core.errors import ConcretizationError, DonatedError
from tracer.core.graph import NumpyArray, Shape, Type

_GO_BETWEENS = ("tracer.", "numpy.", "contextlib")

# Why Python may need a value, and on a second line what to write instead under a transform.
_AS_TRUTH = (
    "a Python `if`, `while` or `bool()`\nBranch with `where` or `lax.cond`, loop with "
    "`lax.while_loop`, and write `&`, `|` and `maximum` for `and`, `or` and `max`"
)
_AS_INDEX = (
    "a size, axis or list index\nTake sizes from shapes, index an array of `tracer.numpy` in place "
    "of a list, and loop with `lax.fori_loop`"
)
_KEEP_IT = "\nKeep it an array: use `.astype`, and the functions of `tracer.numpy` for `math`'s"


class Array:
    """An immutable n-dimensional array, whether concrete or being traced.

    Operators and NumPy-style methods are installed by `tracer.numpy`.
    """

    __slots__ = ("weak",)

    weak: bool
    """Whether the array takes on the dtype of what it meets, as a Python scalar does."""
    placement: ClassVar[Device | None] = None
    """The device that operations on it must run on. A host array that has none follows others."""

    if TYPE_CHECKING:

        def __add__(self, other: Any, /) -> Array: ...
        def __neg__(self) -> Array: ...
        def __iter__(self) -> Iterator[Array]: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __rpow__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = __getitem__ = __add__
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __add__
        __eq__ = __ne__ = __add__  # type: ignore[assignment]
        __abs__ = __invert__ = __neg__
        T: ClassVar[Any]
        at: ClassVar[Any]
        nonzero: ClassVar[Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("`Array` is only a type.\nMake an array with `tracer.numpy.asarray`.")

    def __init_subclass__(cls) -> None:
        cls.__name__ = "Array"  # Python's own errors show it, and users know no other.

    @property
    def type(self) -> Type:
        raise NotImplementedError

    def with_weak(self, weak: bool) -> Array:
        """Return the same values, promoting weakly or not."""
        raise NotImplementedError

    def new_handle(self, weak: bool) -> Array:
        """Return the same values under a new handle, which outlives the donation of this one."""
        return self.with_weak(weak)

    def known_value(self, use: str, *, keeps_gradient: bool = False) -> NumpyArray:
        """Return the values, for Python code that needs them now; `use` names it in errors.

        A second line in `use` says what to write instead, if the values are not known.
        A branch or a shape `keeps_gradient`. A use that does not, such as `float(x)`, is refused
        for a value that is being differentiated.
        """
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.type.nbytes

    @property
    def device(self) -> Device | None:
        return self.placement or CPU

    def devices(self) -> set[Device]:
        """Return a set of the one device that holds the array."""
        if (device := self.device) is None:
            raise ConcretizationError(
                f"`.devices()` needs an array in memory, got a traced {self.type}.\n"
                "Ask outside the transform."
            )
        return {device}

    def block_until_ready(self) -> Array:
        return self

    def item(self, *index: Any) -> Any:
        return self.known_value("`.item()`" + _KEEP_IT).item(*index)

    def tolist(self) -> Any:
        return self.known_value("`.tolist()`" + _KEEP_IT).tolist()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"len() needs an array with at least one axis, got {self.type}.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.known_value(_AS_TRUTH, keeps_gradient=True))

    def _real_value(self, use: str, keeps_gradient: bool = False) -> NumpyArray:
        if self.dtype.kind == "c":
            raise TypeError(f"{use} needs a real number, got {self.type}.\nTake `.real` or `abs`.")
        return self.known_value(use + _KEEP_IT, keeps_gradient=keeps_gradient)

    def __int__(self) -> int:
        return int(self._real_value("`int()`", keeps_gradient=True))

    def __index__(self) -> int:
        return operator.index(self.known_value(_AS_INDEX, keeps_gradient=True))

    def __float__(self) -> float:
        return float(self._real_value("`float()`"))

    def __complex__(self) -> complex:
        return complex(self.known_value("`complex()`" + _KEEP_IT))

    def __trunc__(self) -> int:
        return int(self)

    def __floor__(self) -> int:
        number: float = self.known_value("`math.floor()`" + _KEEP_IT, keeps_gradient=True).item()
        return math.floor(number)

    def __ceil__(self) -> int:
        number: float = self.known_value("`math.ceil()`" + _KEEP_IT, keeps_gradient=True).item()
        return math.ceil(number)

    def __format__(self, spec: str) -> str:
        if not spec:
            return str(self)
        if self.shape:
            raise TypeError(
                f"The format {spec!r} needs a scalar, got {self.type}.\n"
                "Format the elements one by one, or use `np.array2string(x, precision=...)`."
            )
        use = "formatting\nTo print when the program runs, use `tracer.debug.print`"
        return format(self.known_value(use, keeps_gradient=True), spec)

    def __copy__(self) -> Array:
        return self.new_handle(self.weak)

    def __deepcopy__(self, memo: object) -> Array:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return placed, (self.known_value("pickling"), self.weak, self.placement)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NumpyArray:
        use = "conversion to a NumPy array\nUse `tracer.numpy` for `np.array` and `np.asarray`"
        if self.dtype.kind in "biu":  # NumPy gives no sign of whether it is indexing.
            use += ", and index a NumPy array as `tracer.numpy.asarray(a)[i]`"
        values = self.known_value(use)
        if copy is None and is_for_scipy():
            return np.array(values, dtype=dtype)
        # A view of a read-only buffer, unlike a view with its flag cleared, cannot be unlocked.
        view = np.asarray(values.data.toreadonly())
        return np.array(view, dtype=dtype, copy=copy)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        # PyTorch writes through the read-only flag, so memory is shared only on request.
        values, shares = self.known_value("DLPack export"), is_shared_by_dlpack(copy, max_version)
        exported = values.view() if shares else np.asarray(values, order="C")
        if shares:
            exported.flags.writeable = False
        return exported.__dlpack__(
            stream=stream, max_version=max_version, dl_device=dl_device, copy=not shares
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.known_value("DLPack export").__dlpack_device__()


class Stored(Array):
    """An array whose values are in some device's memory. Nobody else may write to that memory.

    The native dispatcher reads and fills both slots; donation sets `_value` to None.
    """

    __slots__ = ("_value",)

    def __init__(self, value: Any, weak: bool = False) -> None:
        self._value = value
        self.weak = weak

    @property
    def value(self) -> Any:
        if self._value is None:
            raise donated_error()
        return self._value

    def with_weak(self, weak: bool) -> Array:
        return self if weak == self.weak else self.__class__(self.value, weak)

    def new_handle(self, weak: bool) -> Array:
        return self.__class__(self.value, weak)

    def __repr__(self) -> str:
        if self._value is None:
            return "Array(<donated>)"
        values = np.array2string(self.known_value("printing"), separator=", ", prefix="Array(")
        weak = ", weak=True" if self.weak else ""
        device = "" if self.device == CPU else f", device={self.device}"
        return f"Array({values}, dtype={self.dtype}{weak}{device})"

    def __str__(self) -> str:
        return repr(self) if self._value is None else str(self.known_value("printing"))


class Concrete(Stored):
    """An array on the host, whose `value` is a NumPy array."""

    __slots__ = ()

    _value: NumpyArray | None
    if TYPE_CHECKING:
        value: NumpyArray

    @property
    def type(self) -> Type:
        value = self.value
        return Type(value.shape, value.dtype)

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def known_value(self, use: str, *, keeps_gradient: bool = False) -> NumpyArray:
        if LOANS and (loan := LOANS.get(id(self._value))):
            loan.is_folded = True
        return self.value


class Committed(Concrete):
    """An array that was placed on the CPU, or computed from one that was."""

    __slots__ = ()

    placement = CPU


def placed(values: NumpyArray, weak: bool, device: Device | None) -> Array:
    """Return an array on `device`, or an unplaced one. On the host it shares `values`."""
    if device is None or device == CPU:
        return (Concrete if device is None else Committed)(values, weak)
    on_gpu: Array = backend("gpu").put(values, weak, device)
    return on_gpu


def is_shared_by_dlpack(copy: bool | None, max_version: tuple[int, int] | None) -> bool:
    """Return whether an export shares the array's memory, which it must then mark read-only."""
    if copy is False and (max_version is None or max_version[0] < 1):
        raise BufferError(
            "An immutable array is shared only through DLPack 1 or later, which can mark it as "
            f"read-only, got {max_version=}.\nPass `max_version=(1, 0)`, or leave out `copy=False`."
        )
    return copy is False


def is_for_scipy() -> bool:
    """Return whether SciPy is asking, whose `overwrite_a=True` writes through a read-only flag."""
    frame: FrameType | None = sys._getframe(1)
    module = ""
    while frame and (module := frame.f_globals.get("__name__", "")).startswith(_GO_BETWEENS):
        frame = frame.f_back
    return module.startswith("scipy.")


def donated_error() -> DonatedError:
    return DonatedError(
        "This array was donated to a jitted call, which may have reused its memory.\n"
        "Use the call's result instead, or leave the argument out of `donate_argnums`."
    )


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
    """The copies that a trace takes of NumPy arrays, whose owners may write to them at any time.

    A snapshot is normally a constant of the graph. Under `jit`, one of a large array, or of a part
    of one, is *lent* instead: it is captured as an input, so that the program can read the
    original. A trace shares its snapshots with the traces within it.
    """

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
            copy = np.array(value, dtype=dtype, order="C")
        elif is_lent and self.loans[id(copy)].owner() is not owner:
            copy = copy.view()  # Another array has taken the address, and needs a loan of its own.
        else:
            return copy
        if is_lent:
            loan = Loan(copy, weakref.ref(owner), value.ctypes.data, value.strides)
            self.loans[id(copy)] = LOANS[id(copy)] = loan
        self._copies[key] = copy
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
    bits = f"u{a.itemsize}" if a.itemsize <= 8 else np.dtype("u8,u8")
    return a.dtype == b.dtype and np.array_equal(a.view(bits), b.view(bits))
