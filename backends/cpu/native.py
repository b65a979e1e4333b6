"""Turns a kernel module into machine code in this process."""

import functools
import threading

import llvmlite.binding as llvm

from ..kernel import Module
from ..llvm import emit
from .target import Target

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

_lock = threading.Lock()


def _new_machine(target: Target, effort: int) -> llvm.TargetMachine:
    # The small code model addresses constants directly, where the default spends a register.
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        target.name, target.features, opt=effort, reloc="pic", codemodel="small"
    )


_machine = functools.cache(_new_machine)


def _optimised(module: Module, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    parsed = llvm.parse_assembly(emit(module))
    parsed.triple = machine.triple
    parsed.data_layout = str(machine.target_data)
    # The builder has merged, hoisted and vectorised already: only variables are left to promote.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return parsed


def assembly(module: Module, target: Target) -> str:
    with _lock:
        machine = _machine(target, 2)
        return str(machine.emit_assembly(_optimised(module, machine)))


def object_code(module: Module, target: Target, effort: int = 2) -> bytes:
    """Relocatable code, which holds no addresses. `effort` is LLVM's level, from 0 to 3."""
    with _lock:
        machine = _machine(target, effort)
        return bytes(machine.emit_object(_optimised(module, machine)))


class Library:
    """Loaded object code, which is freed with this object."""

    def __init__(self, code: bytes, target: Target) -> None:
        with _lock:
            # llvmlite's memory manager keeps code and data close, as the small code model needs.
            self._engine = llvm.create_mcjit_compiler(
                llvm.parse_assembly(""), _new_machine(target, 0), use_lmm=True
            )
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))
