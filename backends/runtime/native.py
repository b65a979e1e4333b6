"""Turns a kernel module into machine code in this process."""

import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import llvmlite.binding as llvm

from tracer.core.process import LOCK

from ..codegen.host import IS_X86, Target, emit_for_cpu
from ..codegen.kernel_ir import Module
from ..codegen.llvm_pipeline import prepared

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

_library_numbers = itertools.count()
# A linker takes 120 kB, and until it is freed 12 kB more for each library that it has ever loaded.
_LIBRARIES_PER_LINKER = 32
_dropped: list[list[Any]] = []
"""These libraries are yet to be unloaded. Each is listed with its linker."""

_TURN = threading.RLock()
"""A `Compilation` holds this, since it may run on another thread than the holder of `LOCK`."""

# Together these take a quarter of the code generator's time, and gain nothing where strides are
# constants, addresses have an index and the processor reorders instructions. The scheduler that
# comes before register allocation must stay: without it, AVX2's products spill.
_IDLE_PASSES = ("lsr", "post-ra") if IS_X86 else ()

# Hooks that run before a fork do so in reverse order, so `LOCK` is taken first, as everywhere.
for _lock in (_TURN, LOCK):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@functools.cache
def _machine(target: Target, optimises: bool) -> llvm.TargetMachine:
    # The small code model addresses constants directly, where the default spends a register.
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        target.name, target.features, opt=2 * optimises, reloc="pic", codemodel="small"
    )


@contextmanager
def _without(passes: Sequence[str]) -> Iterator[None]:
    """Disable passes for this block only: LLVM's options are global, and Numba may share them."""
    try:
        for name in passes:
            llvm.set_option("tracer", f"-disable-{name}=true")
        yield
    finally:
        for name in passes:
            llvm.set_option("tracer", f"-disable-{name}=false")


class Compilation:
    """A compilation makes relocatable code, which holds no addresses. Use it under `LOCK`.

    An `effort` of 0 is the quickest, 1 suits the loops of stages, and 2 runs all of LLVM's passes.
    """

    def __init__(self, module: Module, target: Target, effort: int = 1) -> None:
        self._text, self._target, self._effort = emit_for_cpu(module), target, effort
        self._code: bytes | None = None

    def start(self) -> None:
        """Let another thread do the work. If none can, or if it fails, `code` does the work."""
        is_generating = threading.Event()

        def work() -> None:
            with suppress(Exception):
                self.code(is_generating.set)
            is_generating.set()

        with suppress(RuntimeError):
            threading.Thread(target=work, name="tracer compiler", daemon=False).start()
            # Each of the short calls before the long one would wait 5 ms for a busy thread's GIL.
            is_generating.wait(timeout=1)

    def assembly(self) -> str:
        with self._prepared() as (machine, parsed):
            return str(machine.emit_assembly(parsed))

    def code(self, on_generating: Callable[[], None] = lambda: None) -> bytes:
        with _TURN:
            if self._code is None:
                with self._prepared() as (machine, parsed):
                    on_generating()
                    self._code = bytes(machine.emit_object(parsed))
            return self._code

    @contextmanager
    def _prepared(self) -> Iterator[tuple[llvm.TargetMachine, llvm.ModuleRef]]:
        with _TURN, _without(_IDLE_PASSES if self._effort == 1 else ()):
            machine = _machine(self._target, self._effort > 0)
            with prepared(self._text, machine, tidied=self._effort > 0) as parsed:
                yield machine, parsed


def assembly(module: Module, target: Target) -> str:
    with LOCK:
        return Compilation(module, target).assembly()


def object_code(module: Module, target: Target, effort: int = 1) -> bytes:
    with LOCK:
        return Compilation(module, target, effort).code()


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    # JITLink keeps a library's code and data in one block, as the small code model needs.
    # MCJIT's memory managers either scatter them or abort on a call into the process.
    return llvm.create_lljit_compiler(use_jit_link=True)


def _unload(loaded: list[Any]) -> None:
    """Unload a library now or later: a finaliser may hold any lock, so it never waits for ours."""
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
    """Loaded object code, in one piece or several, which is freed with this object.

    A symbol that the code does not define comes from `imports`, or else from the process.
    """

    def __init__(
        self,
        code: bytes | Sequence[bytes],
        exports: Iterable[str],
        imports: Mapping[str, int] | None = None,
    ) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for piece in [code] if isinstance(code, bytes) else code:
            builder.add_object_img(piece)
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
