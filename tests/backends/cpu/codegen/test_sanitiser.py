"""The checking mode, shown faults that are planted in the passes."""

from dataclasses import replace

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.backends.programs import assert_compiled_matches_eager, drop_masks_of_stores, normal
from tracer import nn
from tracer.backends.codegen.builder import Kernel
from tracer.backends.codegen.kernel_ir import Module
from tracer.backends.codegen.llvm_emitter import emit
from tracer.backends.cpu import pipeline as compiler
from tracer.backends.cpu.codegen import program
from tracer.backends.cpu.codegen.vectors import VectorEvaluator
from tracer.backends.cpu.runtime import jobs
from tracer.backends.loop_ir.expressions import Index
from tracer.core.dtypes import FLOAT32, INT64
from tracer.core.errors import InvalidIRError
from tracer.core.graph import Graph, Type, Var


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    monkeypatch.setenv("TRACER_CHECK", "1")


def centred(x):
    return x - x.sum(0)


def run(function, *arguments):
    return np.asarray(tracer.jit(lambda *xs: function(*xs))(*arguments))


def test_a_right_program_on_several_threads_passes():
    assert_compiled_matches_eager(lambda x, w: nn.softmax(x @ w), normal(5003, 33), normal(33, 9))


def test_a_setting_that_makes_no_sense_raises(monkeypatch):
    monkeypatch.setenv("TRACER_CHECK", "yes")
    with pytest.raises(ValueError, match="TRACER_CHECK must be 0 or 1"):
        run(centred, normal(3))


def test_every_graph_is_verified():
    with pytest.raises(InvalidIRError, match="an output is undefined"):
        Graph([], [], [Var(Type((), FLOAT32))])


def test_kernels_are_verified():
    k = Kernel(Module(), "mixed", [FLOAT32, INT64], INT64)
    k.finish(k.parameters[0] + k.parameters[1])
    with pytest.raises(InvalidIRError, match="mixes types"):
        emit(k.module)


def with_indices(change):
    return lambda stage: stage.with_accesses(lambda x: x._replace(indices=change(x.indices)))


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda a, b: [b, a], "before it is written"),
        (lambda a, b: [a], "nothing writes result0"),
        (lambda a, b: [a, replace(b, extents=(5, 8))], "from 0 to 7 along 7 places"),
        (lambda a, b: [a, replace(b, extents=(5,))], "an axis that it lacks"),
        (lambda a, b: [replace(a, reduced=frozenset()), b], "reduced axes"),
        (lambda a, b: [a, with_indices(lambda at: at[:1])(b)], "1 indices"),
        (lambda a, b: [a, with_indices(lambda at: (*at[:-1], Index()))(b)], "in no order"),
    ],
)
def test_the_pass_that_spoils_a_stage_is_named(monkeypatch, spoil, message):
    def coalesce(steps, results, costs):
        return spoil(*steps)

    monkeypatch.setattr(compiler, "coalesce", coalesce)
    with pytest.raises(InvalidIRError, match=f"After `coalesce`.*{message}"):
        run(centred, normal(5, 7))


@pytest.mark.parametrize("size", [7, 300_003], ids=["alone", "on threads"])
def test_a_vector_that_overruns_raises_and_names_its_stage(monkeypatch, size):
    monkeypatch.setattr(VectorEvaluator, "first_lanes", lambda *_: None)
    with pytest.raises(InvalidIRError, match=r"(?s)reached outside \w+0:f32\[.*tanh"):
        run(tnp.tanh, normal(size))


@pytest.mark.parametrize(
    "function, shape, donated, buffer",
    [
        (tnp.tanh, (67,), (), "result0"),
        (tnp.tanh, (67,), (0,), "result0"),
        (tnp.tanh, (300_003,), (), "result0"),
        (lambda x: (x - x.sum(0)).max(), (50, 67), (), r"temporary\w+:f32\[67\]"),
        (lambda x: (nn.softmax(x) @ x[:67]).max(), (5000, 67), (), r"temporary\w+:f32\[5000"),
    ],
    ids=["result", "donated", "on threads", "arena", "scratch"],
)
def test_machine_code_that_overruns_damages_a_canary(monkeypatch, function, shape, donated, buffer):
    drop_masks_of_stores(monkeypatch)
    with pytest.raises(InvalidIRError, match=f"This stage wrote outside {buffer}"):
        tracer.jit(lambda x: function(x), donate_argnums=donated)(tnp.array(normal(*shape)))


def test_a_library_routine_that_overruns_damages_a_canary(monkeypatch):
    context_of = jobs.context_of

    def with_late_result(job, workspace, arrays):
        *others, (address, nbytes) = arrays
        return context_of(job, workspace, [*others, (address.kernel.offset(address, 4), nbytes)])

    monkeypatch.setattr(jobs, "context_of", with_late_result)
    with pytest.raises(InvalidIRError, match="This routine wrote outside"):
        run(tnp.linalg.cholesky, np.eye(20, dtype=np.float32))


def test_a_gather_that_strays_raises(monkeypatch):
    x, places = normal(40), np.arange(32)
    assert (run(lambda x, i: x[i], x, places) == x[:32]).all()
    address = VectorEvaluator.address

    def earlier(self, access, *arguments):
        pointer, step = address(self, access, *arguments)
        return self.k.offset(pointer, -4 * bool(access.operands)), step

    monkeypatch.setattr(VectorEvaluator, "address", earlier)
    with pytest.raises(InvalidIRError, match=r"reached outside input0:f32\[40\]"):
        run(lambda x, i: x[i], x, places)


@pytest.mark.parametrize("shape", [(50, 70), (5000, 70)], ids=["arena", "scratch"])
def test_memory_that_is_never_written_holds_nan(monkeypatch, shape):
    run_stage = program.Frame.run_stage
    monkeypatch.setattr(
        program.Frame, "run_stage", lambda self, stage: stage.reduced or run_stage(self, stage)
    )
    assert np.isnan(run(lambda x: x - x.sum(1, keepdims=True), normal(*shape))).all()
