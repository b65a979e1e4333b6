"""The pool is set up once in a process, so each case runs in its own."""

import os

import pytest

from tests.processes import run_python
from tracer.backends.runtime import thread_pool

PRELUDE = """
import ctypes, os, threading, time
import numpy as np
from tracer.backends.runtime.native import Library, object_code
from tracer.backends.runtime.executable import runtime_symbols
from tracer.backends.runtime.routine import Routine
from tracer.backends.codegen.host import current_target
from tracer.backends.codegen.kernel_ir import POINTER, Module
from tracer.core.dtypes import INT64

module = Module()
k = Routine(module, "repeat", [POINTER, INT64, INT64], exported=True)
with k.loop(k.parameters[2]):
    k.call("tracer_parallel", k.symbol("task"), *k.parameters[:2])
k = Routine(module, "task", [POINTER, INT64, INT64])
rows, chunk, thread = k.parameters
with k.loop(50):
    k.put(rows, chunk * 2, k.word(rows, chunk * 2) + 1)
k.put(rows, chunk * 2 + 1, k.word(rows, chunk * 2 + 1) | (k.constant(1) << thread))
library = Library(object_code(module, current_target(), 0), ["repeat"], runtime_symbols())
repeat = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(library.address("repeat"))

def threads_used(chunks, times=200):
    rows = np.zeros((chunks + 1, 2), np.int64)
    repeat(rows.ctypes.data, chunks, times)
    assert rows[:, 0].tolist() == [50 * times] * chunks + [0]
    return int(np.bitwise_or.reduce(rows[:, 1]))

def until_a_worker_helps():
    while threads_used(1000) < 2:
        pass
"""

linux_only = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_every_chunk_runs_once_on_a_thread_of_the_pool(threads):
    script = f"""
for chunks in (0, 1, 2, 3, 7, 64, 1000):
    assert threads_used(chunks) < 2 ** min({threads}, max(chunks, 1))
"""
    run_python(PRELUDE + script, TRACER_NUM_THREADS=str(threads))


def test_concurrent_callers_forked_children_and_exit_while_spinning():
    script = """
from concurrent.futures import ThreadPoolExecutor
until_a_worker_helps()
with ThreadPoolExecutor(3) as executor:
    assert all(executor.map(threads_used, [5, 64, 300] * 10))
if os.fork() == 0:
    until_a_worker_helps()
    os._exit(0)
assert os.wait()[1] == 0
until_a_worker_helps()
"""
    run_python(PRELUDE + script, TRACER_NUM_THREADS="2")


@linux_only
def test_workers_start_when_needed_sleep_when_idle_and_wake_with_their_cores():
    script = """
before = set(os.listdir("/proc/self/task"))
threads_used(1)
assert set(os.listdir("/proc/self/task")) == before
until_a_worker_helps()
(worker,) = set(os.listdir("/proc/self/task")) - before
while open(f"/proc/self/task/{worker}/stat").read().rpartition(")")[2].split()[0] != "S":
    time.sleep(0.001)
until_a_worker_helps()
while os.sched_getaffinity(int(worker)) != os.sched_getaffinity(0):
    threads_used(2)
"""
    run_python(PRELUDE + script, TRACER_NUM_THREADS="2")


@linux_only
def test_the_thread_count_follows_the_affinity_mask():
    script = """
import os
from tracer.backends.runtime import thread_pool as pool
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
assert pool.thread_count() == 1
"""
    run_python(script, TRACER_NUM_THREADS="")


@pytest.mark.parametrize("setting", ["0", "-1", "many", "1.5"])
def test_a_bad_thread_count_is_refused(setting, monkeypatch):
    monkeypatch.setenv("TRACER_NUM_THREADS", setting)
    with pytest.raises(ValueError, match="TRACER_NUM_THREADS must be a positive integer"):
        thread_pool.thread_count.__wrapped__()


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "9000000 100000"}, 64),
        ("0::/pod/job", {"pod/cpu.max": "5000 100000", "pod/job/cpu.max": "400000 100000"}, 1),
        (
            "4:cpu,cpuacct:/unseen",
            {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"},
            3,
        ),
        ("4:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_a_quota_limits_the_cores(membership, files, expected, tmp_path, monkeypatch):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(thread_pool, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(thread_pool, "_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert thread_pool.usable_cores() == expected
