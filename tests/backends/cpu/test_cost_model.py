"""The CPU's cost model: where its cache sizes come from, and that any values will do."""

import dataclasses

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.backends.programs import assert_compiled_matches_eager, normal
from tracer import lax, nn
from tracer.backends.codegen import host
from tracer.backends.codegen.host import cache_sizes
from tracer.backends.cpu import pipeline
from tracer.backends.cpu.cost_model import CostModel, current_model, host_model, using_model
from tracer.backends.cpu.runtime.loading import compile_graph
from tracer.backends.loop_ir.cost_model import LoopCosts


def test_cache_sizes_are_read_as_linux_lists_them(tmp_path):
    caches = [("Data", 1, "32K"), ("Instruction", 1, "64K"), ("Unified", 2, "2048K")]
    for number, values in enumerate([*caches, ("Unified", 3, "0K"), ("Unified", 4, "?"), ()]):
        (folder := tmp_path / f"index{number}").mkdir()
        for name, value in zip(["type", "level", "size"], values, strict=False):
            (folder / name).write_text(f"{value}\n")
    assert cache_sizes(str(tmp_path)) == {1: 2**15, 2: 2**21}
    assert cache_sizes(str(tmp_path / "missing")) == {}


def test_the_hosts_model_follows_the_caches_that_are_known(monkeypatch):
    monkeypatch.setattr(host, "cache_sizes", lambda: {2: 2**19})
    model = host_model()
    assert (model.l1_bytes, model.l2_bytes) == (CostModel.l1_bytes, CostModel.l2_bytes // 2)


def test_a_named_level_gives_every_machine_the_same_model(monkeypatch):
    monkeypatch.setattr(host, "cache_sizes", lambda: {2: 2**19})
    monkeypatch.setenv("TRACER_CPU", "x86-64-v2")
    assert host_model() == CostModel()


def test_no_field_hides_an_inherited_one():
    assert not {field.name for field in dataclasses.fields(LoopCosts)} & {
        *CostModel.__annotations__
    }


def test_the_model_is_in_the_key_of_the_compilation_cache(cache_folder, monkeypatch):
    planned, plan = [], pipeline.plan
    monkeypatch.setattr(pipeline, "plan", lambda *x: planned.append(current_model()) or plan(*x))
    models = [CostModel(), CostModel(l2_bytes=1000), CostModel(fork=1.0)]
    for model in models * 2:
        with using_model(model):
            compile_graph(tracer.make_ir(tnp.negative)(np.ones(3)))
    assert planned == models
    for sizes in [{2: 2**19}, {2: 2**20}] * 2:
        monkeypatch.setattr(host, "cache_sizes", sizes.copy)
        compile_graph(tracer.make_ir(tnp.negative)(np.ones(3)))
    assert [x.l2_bytes / CostModel.l2_bytes for x in planned[len(models) :]] == [0.5, 1]


@pytest.mark.parametrize("factor", [1e-9, 16])
def test_extreme_values_give_a_correct_program(factor):
    def function(x, w):
        grid = lax.fori_loop(0, 3, lambda _, u: tnp.pad(u, 1)[2:, :-2] + u / 2, x)
        return nn.softmax(x @ w).sum(0), grid[::3].T, x.at[np.array([1, 5, 1])].add(w[:, :3].T)

    values = {name: getattr(CostModel, name) for name in CostModel.__annotations__}
    scaled = {
        k: max(1, round(x * factor)) if type(x) is int else x * factor for k, x in values.items()
    }
    with using_model(CostModel(**scaled)):
        assert_compiled_matches_eager(function, normal(37, 41), normal(41, 19))
