"""What one process can show: the trivial collectives, the launchers' variables, and the plans."""

import inspect
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tracer
from benchmarks import distributed as benchmark
from tracer import distributed, nn, random
from tracer.backends.codegen.host import current_target
from tracer.backends.cpu import pipeline
from tracer.backends.loop_ir.messages import Exchange
from tracer.backends.loop_ir.steps import Control, all_steps
from tracer.backends.runtime import thread_pool as cores
from tracer.core import devices
from tracer.distributed import collectives, launcher, world
from tracer.nn import training

TREE = {"a": np.ones((2, 3), np.float32), "b": np.arange(3), "c": np.ones(4, np.float32)}


def as_rank(monkeypatch, rank, ranks):
    monkeypatch.setattr(world, "open_link", lambda: SimpleNamespace(rank=rank, ranks=ranks))


def calls_in(function):
    program = pipeline.plan(tracer.make_ir(function)(TREE), (), current_target())
    return [step for step in all_steps(program.steps) if isinstance(step, Control)]


def test_alone_the_collectives_are_trivial_and_leave_no_code():
    distributed.init()
    assert (distributed.rank(), distributed.size(), distributed.barrier()) == (0, 1, None)
    assert distributed.all_gather(TREE)["a"].shape == (1, 2, 3)
    assert distributed.all_sum(True).dtype == np.int64
    assert not np.shares_memory(np.asarray(distributed.broadcast(TREE["a"])), TREE["a"])
    assert calls_in(distributed.all_mean) == []


def test_a_tree_travels_in_one_native_message_for_each_dtype(monkeypatch):
    as_rank(monkeypatch, 0, 2)
    calls = calls_in(lambda x: distributed.all_sum(x))
    assert [type(call) for call in calls] == [Exchange, Exchange]
    assert [(x.message.dtype, x.message.count) for x in calls] == [("float32", 10), ("int64", 3)]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: distributed.broadcast(1, 1), ValueError, "`root` from 0 to 0, got 1"),
        (lambda: distributed.broadcast(1, 0.0), TypeError, "Python integer as `root`"),
        (lambda: distributed.all_sum({"a": "text"}), TypeError, r"cannot send `x\['a'\]`"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("variable", ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_launcher_without_the_extra_is_reported(variable, monkeypatch):
    monkeypatch.setattr(world, "open_link", inspect.unwrap(world.open_link))
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    monkeypatch.setenv(variable, "4")
    with pytest.raises(ImportError, match=r"(?s)one of 4 processes.*the `mpi` extra"):
        distributed.init()
    monkeypatch.setenv("TRACER_MPI", "0")
    assert distributed.size() == 1
    monkeypatch.setenv("TRACER_MPI", "no")
    with pytest.raises(ValueError, match="TRACER_MPI must be"):
        distributed.init()


def test_an_mpi_that_the_launcher_did_not_reach_is_reported(monkeypatch):
    lonely = SimpleNamespace(
        COMM_WORLD=SimpleNamespace(Get_size=lambda: 1), get_vendor=lambda: ("MPICH", ())
    )
    monkeypatch.setattr(world, "_start_mpi", lambda _: lonely)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(RuntimeError, match="MPICH, which mpi4py has loaded, sees only this one"):
        inspect.unwrap(world.open_link)()


def test_a_batch_script_is_no_rank(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert launcher.launched_size() == 1


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        ([range(8)] * 3, 2),
        ([range(2)] * 3, 1),
        ([range(4), range(4, 8)], 4),
        ([range(6), range(6), range(6, 12), range(6, 12)], 3),
    ],
    ids=["unbound", "crowded", "bound to cores", "bound to sockets"],
)
def test_a_share_of_the_cores_follows_the_binding(allowed, expected):
    assert world.fair_share(set(allowed[0]), [*map(set, allowed)]) == expected


def test_ranks_share_a_quota(monkeypatch):
    monkeypatch.setattr(cores, "_shares", [])
    monkeypatch.setattr(cores, "_quotas", lambda: iter([4.0]))
    cores.take_share(16, 4)
    assert cores.usable_cores() == 1


def test_ranks_take_the_gpus_in_turn(monkeypatch):
    monkeypatch.setattr(devices, "backend", lambda _: SimpleNamespace(device_count=lambda: 4))
    monkeypatch.setenv("SLURM_LOCALID", "6")
    assert [devices.named(name).id for name in ("gpu", "gpu:1", "cpu")] == [2, 1, 0]


class Noise(nn.Layer):
    def __call__(self, x):
        return self.next_key()


def test_a_layers_own_keys_differ_between_ranks(monkeypatch):
    keys = []
    for rank in range(2):
        as_rank(monkeypatch, rank, 2)
        with training.on_share(collectives.Share.of(4)):
            keys.append(Noise().train(0, key=random.key(0))[0].tolist())
    assert keys[0] != keys[1]


def test_the_estimate_follows_the_manuals_formula():
    step = 0.03 + 2 * 63 / 64 * 5e6 / 1.25e9 + 12 * 6 * 30e-6
    row = benchmark.estimate(alone=0.025, paired=0.03, nbytes=5_000_000)[-1]
    assert row[:3] == ["64", f"{step * 1e3:.1f}", f"{64 * 0.025 / step:.1f}"]
