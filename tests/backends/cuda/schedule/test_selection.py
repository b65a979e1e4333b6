"""The schedules that an H100 gets, and the cost model's part in them. None needs a driver."""

import dataclasses
from functools import partial

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tracer import lax, nn
from tracer.backends.cuda import pipeline
from tracer.backends.cuda.cost_model import CostModel
from tracer.backends.cuda.ir import Chain, SplitK
from tracer.backends.cuda.target import Target
from tracer.backends.loop_ir.steps import all_stages, all_steps

H100 = Target(90, 132)


def graph_of(function, shapes):
    return tracer.make_ir(function)(*[np.broadcast_to(np.float32(0), shape) for shape in shapes])


def steps_of(function, *shapes, donated=(), target=H100):
    return list(all_steps(pipeline.plan(graph_of(function, shapes), donated, target).steps))


def schedules(function, *shapes, donated=(), target=H100):
    program = pipeline.plan(graph_of(function, shapes), donated, target)
    return [str(stage.schedule) for stage in all_stages(program.steps)]


def oscillate(state):
    return lax.fori_loop(0, 1000, lambda _, x: x + 0.01 * tnp.sin(x[::-1]), state)


def normalise(state):
    return lax.fori_loop(0, 9, lambda _, x: x / x.sum(), state)


PROGRAMS = {
    "a map collapses its loops and moves vectors": (
        lambda x, y: x * y + 1,
        [(4096, 4096)] * 2,
        ["blocks=16384: i1 threads=256 unroll=4 vector=4 steps=16384 -> global"],
    ),
    "a transpose moves vectors along both axes": (
        lambda x: x.T + 1,
        [(4096, 4096)],
        [
            "blocks=4096: i1 threads=16 unroll=4 vector=4 steps=64, "
            "i0 threads=16 unroll=4 vector=4 steps=64 -> global"
        ],
    ),
    "a warp sums a row": (
        lambda x: x.sum(1),
        [(2048, 512)],
        ["blocks=256: i1 threads=32 unroll=16 vector=4, i0 threads=8 steps=256 -> global"],
    ),
    "long columns are split": (
        lambda x: x.sum(0),
        [(65536, 256)],
        [
            "blocks=264 split-K=264: i0 threads=64 unroll=4 vector=4, "
            "i1 threads=4 unroll=16 steps=1024 -> global",
            "blocks=128: i0 threads=2 steps=128, i1 threads=64 unroll=6 -> global",
        ],
    ),
    "a single total is split": (
        tnp.sum,
        [(2**24,)],
        [
            "blocks=528 split-K=528: i0 threads=256 unroll=32 vector=4 steps=2048 -> global",
            "blocks=1: i0 threads=32 unroll=24 vector=4 -> global",
        ],
    ),
    "a large matmul is tiled": (
        tnp.matmul,
        [(2048, 2048)] * 2,
        ["blocks=256: matmul tile=128x128x16 registers=8x8 -> global"],
    ),
    "TF32 uses the tensor cores": (
        partial(tnp.matmul, precision="tensorfloat32"),
        [(2048, 2048)] * 2,
        ["blocks=256: matmul tile=128x128x16 registers=8x8 on tensor cores -> global"],
    ),
    "a deep matmul is tiled and split": (
        tnp.matmul,
        [(256, 65536), (65536, 256)],
        [
            "blocks=264 split-K=66: matmul tile=128x128x16 registers=8x8 -> global",
            "blocks=512: i1 threads=32 unroll=4 vector=4 steps=512, i2 threads=8 steps=9 -> global",
        ],
    ),
    "softmax keeps its totals in shared memory": (
        nn.softmax,
        [(2048, 512)],
        [
            "one block: i1 threads=32 unroll=16 vector=4, i0 threads=4 -> shared",
            "one block: i1 threads=64 unroll=8 vector=4, i0 threads=4 -> shared",
            "one block: i1 threads=128 unroll=4 vector=4, i0 threads=2 unroll=2 vector=2 -> global",
        ],
    ),
    "a tiny loop stays in one thread's registers": (
        oscillate,
        [(2,)],
        [*["one thread: i0 unroll=2 -> registers"] * 3, "one thread: i0 unroll=2 -> global"],
    ),
    "each member of a batch of tiny loops has a thread": (
        tracer.vmap(oscillate),
        [(100_000, 2)],
        [f"one thread: i1 unroll=2 -> {space}" for space in ("global", "registers", "global")],
    ),
}


@pytest.mark.parametrize(("function", "shapes", "expected"), PROGRAMS.values(), ids=PROGRAMS)
def test_schedules(function, shapes, expected):
    assert schedules(function, *shapes) == expected


def test_the_copy_of_a_donated_input_gets_few_blocks():
    copy, _ = schedules(lambda x: x.at[0].set(1), (4096, 4096), donated=[0])
    assert copy.startswith("blocks=264 unless in place:")


def test_a_loop_has_its_sum_split_only_if_the_host_runs_it():
    assert SplitK in map(type, steps_of(normalise, (2**24,)))
    kinds = set(map(type, steps_of(normalise, (2**14,))))
    assert Chain in kinds and SplitK not in kinds


def test_the_passes_obey_the_targets_cost_model():
    def with_costs(function, *shapes, **costs):
        return " ".join(schedules(function, *shapes, target=Target(90, 132, CostModel(**costs))))

    assert "split-K" not in with_costs(tnp.sum, (2**20,), smallest_split=2**30)
    assert "matmul" not in with_costs(tnp.matmul, (512, 512), (512, 512), smallest_matmul=2**40)
    assert "shared" not in with_costs(nn.softmax, (2048, 512), most_private_bytes=1)


@pytest.mark.parametrize("factor", [1e-30, 1e-3, 1e3])
def test_extreme_costs_still_give_kernels(factor):
    def scaled(value):
        return max(1, round(value * min(factor, 4))) if isinstance(value, int) else value * factor

    costs = CostModel(**{k: scaled(v) for k, v in dataclasses.asdict(CostModel()).items()})
    graph = graph_of(lambda x: (nn.softmax(x @ x.T).sum(0), normalise(x)), [(70, 300)])
    assert ".entry" in pipeline.compile_graph(graph, (), Target(90, 132, costs)).ptx


def test_the_cost_model_is_in_the_compilation_caches_key(cache_folder):
    def launches(**costs):
        target = Target(90, 132, CostModel(**costs))
        return len(pipeline.compile_graph(graph_of(nn.softmax, [(64, 64)]), (), target).steps)

    assert launches() == 1 < launches(longest_chain=1)


def test_the_hosts_control_flow_comes_back_from_the_compilation_cache(cache_folder, monkeypatch):
    def function(x):
        x = lax.while_loop(lambda x: x.sum() > 1, normalise, x)
        return lax.cond(x[0] > 0, normalise, tnp.cos, x)[x.argmax() + 1]

    def compiled():
        return repr(pipeline.compile_graph(graph_of(function, [(2**22,)]), (), H100).steps)

    first = compiled()
    assert all(f"{kind}(" in first for kind in ("While", "Branch", "Repeat", "ArenaBuffer"))
    monkeypatch.delattr(pipeline, "plan")
    assert compiled() == first
