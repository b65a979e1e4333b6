"""Python objects as native code sees them: their fields, and NumPy's table of functions.

Whatever has an exported function goes through it. The few fields that are read directly, because
C does so by macro, are checked against live objects when this module is imported.
"""

import ctypes
import sys
import types
import weakref
from typing import Any

import numpy as np

from tracer.core.array import Concrete, Stored
from tracer.core.dtypes import INT32

from ..codegen.kernel_ir import POINTER, Operand, Value
from .routine import WORD, Routine, c_api

REFERENCES, TYPE, SIZE = 0, 1, 2
TUPLE_ITEMS = 4 if sys.version_info >= (3, 14) else 3
LIST_ITEMS = 3
CONTENTS = 2
"""This field is what a cell, a weak reference, a float or a NumPy scalar holds."""
CODE = 6
DATA, RANK, SHAPE, STRIDES, BASE, DTYPE, FLAGS = range(2, 9)
WEAK, VALUE = 2, 3
_MEMBER_DEFINITION, _MEMBER_OFFSET = 5, 2

C_CONTIGUOUS, OWNS_DATA, ALIGNED, WRITEABLE = 0x1, 0x4, 0x100, 0x400

# Positions in NumPy's C API table, which are part of its stable ABI.
_NUMPY_FUNCTIONS = {"PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282}
_NAMED = (np.ndarray, Concrete, dict, list, MemoryError)


class ObjectRoutine(Routine):
    """A routine that handles Python objects, and so holds the GIL."""

    def named(self, value: Any) -> Value:
        """Return the address of None, True, False or one of a few classes."""
        return self.symbol(_symbol(value))

    def is_a(self, value: Value, kind: type) -> Value:
        return self.pointer(value, TYPE).equals(self.named(kind))

    def c_int_at(self, record: Value, field: Operand) -> Value:
        return self.load(self.field(record, field), INT32)

    def acquire(self, value: Value) -> Value:
        self.call("Py_IncRef", value)
        return value

    def release(self, value: Value) -> None:
        """Give up a reference, if `value` is not null."""
        self.call("Py_DecRef", value)

    def new(self, function: str | Value, *arguments: Operand) -> Value:
        """Call a function that gives an object, or null."""
        return self.call(function, *arguments, result=POINTER)


def _symbol(value: Any) -> str:
    return f"python_{getattr(value, '__name__', value)}"


capsule_pointer = c_api("PyCapsule_GetPointer", ctypes.c_int64, ctypes.py_object, ctypes.c_char_p)


def numpy_function(position: int) -> int:
    """Return the address of a function in the table of NumPy's C API."""
    capsule = sys.modules["numpy._core._multiarray_umath"]._ARRAY_API
    return word(capsule_pointer(capsule, None), position)


def imports() -> dict[str, int]:
    """Return the addresses of what `ObjectRoutine` names, and of NumPy's functions."""
    functions = {name: numpy_function(position) for name, position in _NUMPY_FUNCTIONS.items()}
    return functions | {_symbol(value): id(value) for value in (None, True, False, *_NAMED)}


def slot_offset(descriptor: types.MemberDescriptorType) -> int:
    """Return where an instance keeps one of its `__slots__`, in bytes."""
    return word(word(id(descriptor), _MEMBER_DEFINITION), _MEMBER_OFFSET)


def word(address: int, field: int = 0) -> int:
    return ctypes.c_int64.from_address(address + field * WORD).value


def _check_layout() -> None:
    """Raise unless live objects have their fields where the constants above say."""

    def c_int(address: int, field: int) -> int:
        return ctypes.c_int32.from_address(address + field * WORD).value

    def require(condition: bool) -> None:
        if not condition:
            raise RuntimeError(
                "tracer compiles for 64-bit CPython with the GIL, and NumPy 2, but objects are "
                f"laid out otherwise here: Python {sys.version}, NumPy {np.__version__}.\n"
                "Use a standard build of Python, and not a free-threaded one."
            )

    require(sys.implementation.name == "cpython" and sys.maxsize > 2**32)
    require("t" not in sys.abiflags)  # A free-threaded build has other headers and no GIL.
    owner = np.zeros((2, 3, 5))
    array = owner[1]
    pair, items, cell = (owner, array), [owner, array], types.CellType(array)
    handle, real, scalar = Concrete(array, True), 5e-324, np.int64(7)
    references = c_int(id(array), REFERENCES)
    items.append(array)
    require(c_int(id(array), REFERENCES) == references + 1)
    require(word(id(array), TYPE) == id(np.ndarray))
    require(word(id(pair), SIZE) == 2 and word(id(pair), TUPLE_ITEMS + 1) == id(array))
    require(word(id(items), SIZE) == 3 and word(word(id(items), LIST_ITEMS), 1) == id(array))
    mapping = dict.fromkeys("abc")
    require(word(id(mapping), SIZE) == 3 and slot_offset(vars(Stored)["_value"]) == VALUE * WORD)
    require([word(id(x), CONTENTS) for x in (cell, real, scalar)] == [id(array), 1, 7])
    require(word(id(handle), WEAK) == id(True) and word(id(handle), VALUE) == id(array))
    require(word(id(array), DATA) == array.ctypes.data and c_int(id(array), RANK) == 2)
    require(word(id(array), BASE) == id(owner) and word(id(array), DTYPE) == id(array.dtype))
    require(c_int(id(array), FLAGS) == array.flags.num and word(word(id(array), SHAPE), 1) == 5)
    require(word(word(id(array), STRIDES)) == array.strides[0])
    reference = weakref.ref(require)
    require(word(id(reference), CONTENTS) == id(require))
    require(word(id(require), CODE) == id(require.__code__))


_check_layout()
