"""The few LLVM passes that run before its code generator, for any target: SROA and SimplifyCFG."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

from tracer.core.process import LOCK


@contextmanager
def compiling() -> Iterator[None]:
    """Hold the lock that every use of LLVM needs, and pause the garbage collector.

    As in a trace, searching a growing program for cycles would take more than linear time.
    """
    with LOCK:
        was_collecting = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if was_collecting:
                gc.enable()


class _Passes(llvm.ModulePassManager):
    # llvmlite's own order of base classes hides this method, and so never frees the passes.
    _dispose = NewPassManager._dispose


@contextmanager
def prepared(
    text: str, machine: llvm.TargetMachine, tidied: bool = True
) -> Iterator[llvm.ModuleRef]:
    """Parse a module in a context of its own, since the global one keeps constants for ever."""
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as parsed:
        parsed.triple = machine.triple
        parsed.data_layout = str(machine.target_data)
        if tidied:
            _tidy(parsed, machine)
        yield parsed


def _tidy(parsed: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """Promote variables to registers. The builder has already merged, hoisted and vectorised."""
    with (
        _Passes() as passes,
        llvm.create_pipeline_tuning_options() as options,
        # llvmlite never frees a builder's 1.5 kB of callbacks. After a run they point into a dead
        # stack frame, so the builder cannot be used again.
        llvm.create_pass_builder(machine, options) as builder,
    ):
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, builder)
