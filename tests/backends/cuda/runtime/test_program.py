"""Launches become graphs, which are freed with their programs."""

import dataclasses
import gc

import numpy as np
import pytest

from tests.backends.cuda.runtime.watching import assert_on_gpu, first_gpu, on_gpu, runtime
from tests.fuzz.gpu_plans import use_costs
from tracer import jit
from tracer import primitives as prim
from tracer.backends.cuda import pipeline as compiler
from tracer.backends.cuda.cost_model import CostModel
from tracer.backends.loop_ir.steps import Repeat
from tracer.core.dtypes import FLOAT64
from tracer.core.graph import Type
from tracer.core.tracing import build_graph

pytestmark = pytest.mark.gpu


def repeat(count, body):
    return Repeat(blocks=[body], count=count, counter="turn")


def counted(monkeypatch, arrange):
    """How often a kernel runs, if the steps are `arrange([its launch])`."""
    original = compiler.compile_graph

    def compile_graph(*arguments):
        executable = original(*arguments)
        return dataclasses.replace(executable, steps=arrange(list(executable.steps)))

    monkeypatch.setattr(compiler, "compile_graph", compile_graph)
    graph = build_graph(lambda x: [prim.add(x, 1.0)], [Type((), FLOAT64)])
    # Donated, the result is the input, so each launch adds one.
    (result,) = runtime("calls").run(first_gpu().device, graph, [on_gpu(np.zeros(()))], (0,))
    return float(result)


@pytest.mark.parametrize("outer", [0, 1, 4, 5, 37])
@pytest.mark.parametrize("inner", [0, 1, 3, 8, 20])
def test_loops_are_unrolled_to_the_right_count(monkeypatch, outer, inner):
    use_costs(monkeypatch, CostModel(most_recorded_launches=8))
    count = counted(
        monkeypatch, lambda one: [*one, repeat(outer, [repeat(inner, one), *one]), *one]
    )
    assert count == 2 + outer * (inner + 1)


def test_a_long_loop_is_a_few_replays(monkeypatch, standin):
    standin.reset_counts()
    assert counted(monkeypatch, lambda one: [repeat(2000, one)]) == 2000
    assert standin.count("graph_launches") == 4
    assert standin.count("launches") < 1100


def test_an_interrupted_loop_has_queued_little(monkeypatch, standin):
    def interrupt(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(runtime("program").Run, "_verify", interrupt)
    with pytest.raises(KeyboardInterrupt):
        counted(monkeypatch, lambda one: [repeat(10**12, one)])
    assert standin.count("graph_launches") == 16 and not first_gpu().fault.any()


def test_launches_run_in_turn_if_the_driver_cannot_overlap_them(monkeypatch):
    def refuse(graph, edges):
        raise runtime("driver").cuda.Error("operation not supported")

    monkeypatch.setattr(runtime("program"), "_overlap", refuse)
    monkeypatch.setattr(first_gpu(), "overlaps_launches", True)
    assert counted(monkeypatch, lambda one: one * 3) == 3
    assert not first_gpu().overlaps_launches


def test_a_program_takes_its_module_graphs_and_memory_with_it(standin):
    x, memory = on_gpu(np.ones(500)), first_gpu().memory

    def held():
        gc.collect()
        x.block_until_ready()
        in_use = memory.held_bytes - memory.idle_bytes
        return standin.count("live_modules"), standin.count("live_graphs"), in_use

    before = held()
    function = jit(lambda x: (x * np.arange(500.0)).sum())
    assert_on_gpu(function(x), 124750.0)
    assert all(now > then for now, then in zip(held(), before, strict=True))
    del function
    assert held() == before


def test_a_module_that_the_driver_refuses_is_a_runtime_error(monkeypatch, standin):
    original = compiler.compile_graph
    with monkeypatch.context() as patch:
        patch.setattr(
            compiler, "compile_graph", lambda *x: dataclasses.replace(original(*x), ptx="no PTX")
        )
        with pytest.raises(RuntimeError, match="CUDA failed on gpu:0: cuModuleLoadDataEx"):
            jit(lambda x: x + 1, backend="gpu")(1.0)
    assert_on_gpu(jit(lambda x: x + 2, backend="gpu")(1.0), 3.0)
    assert "PTX" in standin.take_fault()
