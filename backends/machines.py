"""What comes before LLVM's code generator, for any target."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

LOCK = threading.RLock()
"""Held for every use of LLVM."""
# A child would wait for ever for a compilation on a thread that it does not have.
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

_pauses: list[None] = []
"""An item while a compilation has the garbage collector switched off."""


@contextmanager
def collection_paused() -> Iterator[None]:
    """As in a trace, searching a growing program for cycles would take more than linear time."""
    is_ours = gc.isenabled()
    if is_ours:
        _pauses.append(None)
        gc.disable()
    try:
        yield
    finally:
        if is_ours:
            _resume_collection()


def _resume_collection() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_collection)


class _Passes(llvm.ModulePassManager):
    # llvmlite's own order of base classes hides this method, and so never frees the passes.
    _dispose = NewPassManager._dispose


@contextmanager
def prepared(
    text: str, machine: llvm.TargetMachine, tidied: bool = True
) -> Iterator[llvm.ModuleRef]:
    """The module, in a context of its own, since the global one keeps constants for ever."""
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as parsed:
        parsed.triple = machine.triple
        parsed.data_layout = str(machine.target_data)
        if tidied:
            _tidy(parsed, machine)
        yield parsed


def _tidy(parsed: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """The builder has merged, hoisted and vectorised: only variables are left to promote."""
    with (
        _Passes() as passes,
        llvm.create_pipeline_tuning_options() as options,
        llvm.create_pass_builder(machine, options) as builder,
    ):
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, builder)
