"""A GPU's memory is reused, is given back, and may run out."""

import gc
import sys
import threading

import numpy as np
import pytest

import tracer.numpy as tnp
from tests.backends.cuda.runtime.watching import assert_on_gpu, first_gpu, on_gpu, runtime
from tracer import jit

pytestmark = pytest.mark.gpu

MIB = 2**20


def in_use():
    gc.collect()
    memory = first_gpu().memory
    return memory.held_bytes - memory.idle_bytes


def test_size_classes_are_aligned_and_waste_little():
    for nbytes in [*range(600), 10**6, 2**30 - 1, 2**30, 2**30 + 1]:
        size = runtime("memory")._size_class(nbytes)
        assert size % 16 == 0 and max(nbytes, 1) <= size <= (nbytes + 16) * 17 / 16


@pytest.mark.parametrize("donated", [None, 0])
def test_calls_leak_nothing(donated):
    step = jit(lambda w, x, i: {"w": w["w"] + x[i]}, donate_argnums=donated)
    w, x = on_gpu({"w": np.zeros(50)}), np.ones(400)

    def train(w):
        for i in range(200):
            w = step(w, x, i)
        return w

    w = train(w)
    before, blocks = (in_use(), first_gpu().memory.held_bytes), sys.getallocatedblocks()
    w = train(w)
    assert (in_use(), first_gpu().memory.held_bytes) == before
    assert sys.getallocatedblocks() - blocks < 100
    assert_on_gpu(w["w"], np.full(50, 400.0))


def test_any_thread_may_drop_an_array():
    before = in_use()
    arrays = [on_gpu(np.ones(1000)), on_gpu(np.ones(1000)).reshape(10, 100)]
    assert in_use() >= before + 16000
    thread = threading.Thread(target=arrays.clear)
    thread.start()
    thread.join()
    assert in_use() == before


def test_the_copy_of_a_host_array_dies_with_it():
    total = jit(tnp.sum, backend="gpu")
    total(np.ones(1000))
    before, data = in_use(), tnp.asarray(np.ones(1000))
    assert float(total(data)) == 1000 and in_use() > before
    del data
    assert in_use() == before


def test_more_than_the_card_holds_is_a_memory_error_that_loses_nothing():
    x = on_gpu(np.ones(4))
    huge = jit(lambda x: (x + 1, tnp.broadcast_to(x[0], (2**20, 2**20))), donate_argnums=0)
    for _ in range(2):
        with pytest.raises(
            MemoryError, match=r"8,796,093,022,208 bytes for f64\[1048576,1048576\]"
        ):
            huge(x)
    assert_on_gpu(x + 1, np.full(4, 2.0))


def test_idle_blocks_are_freed_when_memory_runs_out(standin):
    gpu = first_gpu()
    gpu.within(gpu.memory.release)
    with standin.memory_limit(standin.count("live_bytes") + 10 * MIB):
        for size in (6, 7, 8):
            assert on_gpu(np.ones(size * MIB, np.uint8)).nbytes == size * MIB
        held = on_gpu(np.ones(8 * MIB, np.uint8))
        with pytest.raises(MemoryError, match="Could not allocate 3,145,728 bytes"):
            on_gpu(np.ones(3 * MIB, np.uint8))
        del held
        assert np.asarray(on_gpu(np.ones(3 * MIB, np.uint8))).all()


def test_idle_blocks_do_not_pile_up(monkeypatch):
    gpu = first_gpu()
    gpu.within(gpu.memory.release)
    monkeypatch.setattr(gpu.memory, "capacity", 8 * MIB)
    for size in range(8, 32):
        on_gpu(np.ones(size * MIB // 32, np.uint8))
        assert gpu.memory.idle_bytes <= 5 * MIB
