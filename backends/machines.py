"""What comes before LLVM's code generator, for any target."""

import os
import threading

import llvmlite.binding as llvm

LOCK = threading.RLock()
"""Held for every use of LLVM."""
# A child would wait for ever for a compilation on a thread that it does not have.
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


def prepared(text: str, machine: llvm.TargetMachine, tidied: bool = True) -> llvm.ModuleRef:
    parsed = llvm.parse_assembly(text)
    parsed.triple = machine.triple
    parsed.data_layout = str(machine.target_data)
    if tidied:
        # The builder has merged, hoisted and vectorised: only variables are left to promote.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        options = llvm.create_pipeline_tuning_options()
        passes.run(parsed, llvm.create_pass_builder(machine, options))
    return parsed
