"""Writing the runtime's own native functions, which work on records of 64-bit words."""

import ctypes
import marshal
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, TypeVar

import numpy as np

from tracer.core.dtypes import INT32, INT64
from tracer.core.graph import NumpyArray

from ..codegen.builder import Kernel
from ..codegen.host import CACHE_LINE, current_target
from ..codegen.kernel_ir import POINTER, VOID, Module, Operand, Value
from ..codegen.llvm_emitter import emit
from ..codegen.llvm_pipeline import compiling
from . import disk_cache
from .native import Compilation, Library

WORD = 8

Kept = TypeVar("Kept")
Pointer = Annotated[Value, POINTER]
Word = Annotated[Value, INT64]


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

    def null(self) -> Value:
        return self.constant(0, POINTER)

    def finish_if(self, condition: Value, result: Operand | None = None) -> None:
        with self.when(condition):
            self.finish(result)

    def compile(self, imports: Mapping[str, int]) -> int:
        """Optimise this routine's module, load it for ever, and return the routine's address."""
        code = Code(emit(self.module), lambda: self.module, effort=2)
        return code.load(imports).address(self.function.name)


class NativeFunction:
    """A decorator that makes `body(k, *parameters)` a native function, typed by its annotations.

    Calling the result emits a call, and adds the function to the caller's module if need be.
    """

    def __init__(self, body: Callable[..., Value | None]) -> None:
        self.body, self.name = body, body.__name__
        self.types = annotated(body)
        self.result = self.types.pop("return", VOID)

    def define(self, module: Module, exported: bool = True) -> None:
        builder, types = self.body.__annotations__["k"], list(self.types.values())
        k = builder(module, self.name, types, self.result, exported=exported)
        if (result := self.body(k, *k.parameters)) is not None:
            k.finish(result)

    def address(self, k: Kernel) -> Value:
        if self.name not in k.module.functions:
            self.define(k.module, exported=False)
        return k.symbol(self.name)

    def __call__(self, k: Kernel, *arguments: Operand) -> Value:
        return k.call(self.address(k), *arguments, result=self.result)


def annotated(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the metadata of each of a function's `Annotated` hints, by the parameter's name."""
    hints = function.__annotations__.items()
    return {name: hint.__metadata__[0] for name, hint in hints if hasattr(hint, "__metadata__")}


def c_api(name: str, result: Any, *parameters: Any) -> Any:
    """Return a function of CPython's C API, with a prototype that nobody else shares."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def immortal(value: Kept) -> Kept:
    """Return `value`, which is never freed: workers and destructors run until the very end."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def static_words(count: int, alignment: int = CACHE_LINE) -> NumpyArray:
    """Return zeroed words that native code may use for ever."""
    words = immortal(np.zeros(count + alignment // WORD, INT64))
    start = -words.ctypes.data % alignment // WORD
    return words[start : start + count]


def fixed_code(name: str, definitions: Iterable[Callable[[Module], None]]) -> "Code":
    """Return code that is the same in every process, and so is found on disk by `name` alone.

    It is not optimised: it mostly calls and waits, and its compilation delays the first result.
    """

    def write() -> Module:
        module = Module()
        for define in definitions:
            define(module)
        return module

    return Code(name, write, effort=0)


class Code:
    """The object code of a module, which comes from the disk cache or else is compiled."""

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
