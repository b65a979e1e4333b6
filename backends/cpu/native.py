"""Turns a kernel module into machine code in this process."""

import functools
import itertools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import llvmlite.binding as llvm

from tracer.core.locking import LOCK

from ..kernel import Module
from ..llvm import emit
from ..machines import prepared
from .target import Target

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

_library_numbers = itertools.count()
# A linker takes 120 kB, and until it is freed 12 kB more for each library that it has ever loaded.
_LIBRARIES_PER_LINKER = 32
_dropped: list[list[Any]] = []
"""The libraries that are yet to be unloaded, with their linkers."""


@functools.cache
def _machine(target: Target, effort: int) -> llvm.TargetMachine:
    # The small code model addresses constants directly, where the default spends a register.
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        target.name, target.features, opt=effort, reloc="pic", codemodel="small"
    )


def assembly(module: Module, target: Target) -> str:
    with LOCK:
        machine = _machine(target, 2)
        with prepared(emit(module), machine) as parsed:
            return str(machine.emit_assembly(parsed))


def object_code(module: Module, target: Target, effort: int = 2) -> bytes:
    """Relocatable code, which holds no addresses. `effort` is LLVM's level, from 0 to 3."""
    with LOCK:
        machine = _machine(target, effort)
        with prepared(emit(module), machine, tidied=effort > 0) as parsed:
            return bytes(machine.emit_object(parsed))


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    # JITLink keeps a library's code and data in one block, as the small code model needs.
    # MCJIT's memory managers either scatter them or abort on a call into the process.
    return llvm.create_lljit_compiler(use_jit_link=True)


def _unload(loaded: list[Any]) -> None:
    """A finaliser may run on any thread, holding any lock. So it never waits for ours."""
    _dropped.append(loaded)
    if LOCK.acquire(blocking=False):
        try:
            while _dropped:
                loaded = _dropped.pop()
                loaded[0].close()
                loaded.clear()  # The linker, through which that went, may be freed now.
        finally:
            LOCK.release()


class Library:
    """Loaded object code, which is freed with this object.

    A symbol that the code does not define comes from `imports`, or else from the process.
    """

    def __init__(
        self, code: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None
    ) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        with LOCK:
            number = next(_library_numbers)
            linker = _linker(number // _LIBRARIES_PER_LINKER)
            self._tracker = builder.link(linker, f"library{number}")
        # At exit, other threads may still be running the code.
        weakref.finalize(self, _unload, [self._tracker, linker]).atexit = False

    def address(self, export: str) -> int:
        return int(self._tracker[export])
