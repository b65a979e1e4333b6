"""A program is the same however its functions are shared out to LLVM, and whatever befalls that."""

import threading
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.backends.programs import Compiled, normal
from tracer.backends.codegen.host import current_target
from tracer.backends.cpu import pipeline
from tracer.backends.cpu.codegen import functions
from tracer.backends.cpu.cost_model import host_model, using_model
from tracer.backends.runtime.native import object_code

X = 1e9 * normal(9, 40)


def waves(x):
    """Several stages, which share the tables and the function for a sine's large arguments."""
    return [tnp.sin(x[:rows]).sum(axis=0) for rows in (2, 5, 9)]


def compiled_bits():
    return [np.asarray(x).tobytes() for x in tracer.jit(lambda x: waves(x))(X)]


@pytest.fixture(scope="module")
def expected():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(functions, "thread_count", lambda: 1)
        return compiled_bits()


@pytest.fixture
def small_batches(expected, monkeypatch):
    monkeypatch.setattr(functions, "thread_count", lambda: 2)
    monkeypatch.delenv("TRACER_CHECK", raising=False)
    with using_model(replace(host_model(), first_batch=1, batch_growth=1)):
        yield


def test_batches_give_the_same_bits(small_batches, expected):
    assert len(pipeline.generate(tracer.make_ir(waves)(X), (), current_target()).code) > 2
    assert compiled_bits() == expected


def test_the_caller_compiles_if_no_thread_can_start(small_batches, expected, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert compiled_bits() == expected


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_failure_reaches_the_caller_and_leaves_no_trace(
    small_batches, expected, monkeypatch, error
):
    emit = llvm.TargetMachine.emit_object

    def fail(*arguments):
        if error is MemoryError or threading.current_thread() is threading.main_thread():
            raise error
        return emit(*arguments)

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(llvm.TargetMachine, "emit_object", fail)
        compiled_bits()
    assert compiled_bits() == expected


def test_other_users_of_llvm_keep_all_of_its_passes():
    module, target = Compiled(tnp.matmul, X, X.T).writer.module, current_target()
    before = object_code(module, target, effort=2)
    object_code(module, target)
    assert object_code(module, target, effort=2) == before
