"""Writing the runtime's own native functions, which work on records of 64-bit words."""

import ctypes
import marshal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from tracer.core.dtypes import INT32, INT64
from tracer.core.graph import NumpyArray

from ... import disk
from ...builder import Kernel
from ...kernel import POINTER, Module, Operand, Value
from ...llvm import emit
from ...machines import compiling
from ..native import Library, object_code
from ..target import CACHE_LINE, current_target

WORD = 8

Kept = TypeVar("Kept")


def nanoseconds(k: Kernel) -> Value:
    clock = k.allocate(2 * WORD)
    k.call("clock_gettime", k.constant(time.CLOCK_MONOTONIC, INT32), clock, result=INT32)
    return k.load(clock, INT64) * 10**9 + k.load(k.offset(clock, WORD), INT64)


class Routine(Kernel):
    """A kernel that reads and writes records. A field is the number of a word in its record."""

    def field(self, record: Value, field: Operand) -> Value:
        return self.offset(record, field, WORD)

    def word(self, record: Value, field: Operand = 0) -> Value:
        return self.load(self.field(record, field), INT64)

    def pointer(self, record: Value, field: Operand = 0) -> Value:
        return self.load(self.field(record, field), POINTER)

    def put(self, record: Value, field: Operand, value: Operand) -> None:
        self.store(self.field(record, field), self.cast(value))

    def c_int(self, number: int) -> Value:
        return self.constant(number, INT32)

    nanoseconds = nanoseconds

    def finish_if(self, condition: Value, result: Operand | None = None) -> None:
        with self.when(condition):
            self.finish(result)


def immortal(value: Kept) -> Kept:
    """`value`, never to be freed: workers and destructors run until the process is gone."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def static_words(count: int, alignment: int = CACHE_LINE) -> NumpyArray:
    """Zeroed words that native code may use for ever."""
    words = immortal(np.zeros(count + alignment // WORD, INT64))
    start = -words.ctypes.data % alignment // WORD
    return words[start : start + count]


def load_for_ever(module: Module, imports: Mapping[str, int], effort: int = 0) -> Library:
    """Most such code only calls and waits, and its compilation delays the first result."""
    return _load(emit(module), lambda: module, imports, effort)


def load_fixed(
    definitions: Sequence[Callable[[Module], None]], imports: Mapping[str, int]
) -> Library:
    """For code that is the same in every process, so that it is found on disk by name alone."""

    def write() -> Module:
        module = Module()
        for define in definitions:
            define(module)
        return module

    return _load([(x.__module__, x.__name__) for x in definitions], write, imports, effort=0)


@compiling()
def _load(
    identity: object, write: Callable[[], Module], imports: Mapping[str, int], effort: int
) -> Library:
    target = current_target()
    key = disk.key_of(identity, target, effort) if disk.is_on() else None
    entry = disk.read(key) if key else None
    if entry is None:
        module = write()
        exports = [name for name, function in module.functions.items() if function.exported]
        entry = marshal.dumps((object_code(module, target, effort), exports))
        if key:
            disk.write(key, entry)
    code, exports = marshal.loads(entry)
    return immortal(Library(code, exports, imports))
