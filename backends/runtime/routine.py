"""Writing the runtime's own native functions, which work on records of 64-bit words."""

import ctypes
import marshal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from tracer.core.dtypes import INT32, INT64
from tracer.core.graph import NumpyArray

from ..codegen.builder import Kernel
from ..codegen.host import CACHE_LINE, current_target
from ..codegen.kernel_ir import POINTER, Module, Operand, Value
from ..codegen.llvm_emitter import emit
from ..codegen.llvm_pipeline import compiling
from . import disk_cache
from .native import Compilation, Library

WORD = 8

Kept = TypeVar("Kept")
Definitions = Sequence[Callable[[Module], None]]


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
    return Code(emit(module), lambda: module, effort).load(imports)


def load_fixed(definitions: Definitions, imports: Mapping[str, int]) -> Library:
    return fixed_code(definitions).load(imports)


def fixed_code(definitions: Definitions) -> "Code":
    """It is the same in every process, so it is found on disk by name alone."""

    def write() -> Module:
        module = Module()
        for define in definitions:
            define(module)
        return module

    return Code([(x.__module__, x.__name__) for x in definitions], write, effort=0)


class Code:
    """A module's object code: from the disk, or else being compiled."""

    @compiling()
    def __init__(self, identity: object, write: Callable[[], Module], effort: int) -> None:
        target = current_target()
        self._key = disk_cache.key_of(identity, target, effort) if disk_cache.is_on() else None
        self._entry = disk_cache.read(self._key) if self._key else None
        if self._entry is None:
            module = write()
            self._exports = [name for name, each in module.functions.items() if each.exported]
            self._compilation = Compilation(module, target, effort)

    def start(self) -> None:
        if self._entry is None:
            self._compilation.start()

    @compiling()
    def load(self, imports: Mapping[str, int]) -> Library:
        if self._entry is None:
            self._entry = marshal.dumps((self._compilation.code(), self._exports))
            if self._key:
                disk_cache.write(self._key, self._entry)
        code, exports = marshal.loads(self._entry)
        return immortal(Library(code, exports, imports))
