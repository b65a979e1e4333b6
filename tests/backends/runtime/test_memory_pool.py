import threading

import numpy as np
import pytest

from tests.backends.runtime.programs import address, copier, executable, flat_call
from tracer.backends.runtime import memory_pool, thread_pool
from tracer.core.array import Concrete
from tracer.core.dtypes import FLOAT32, INT64
from tracer.core.graph import Type


def maker(size, **options):
    return flat_call(executable(lambda *_: None, [], [Type((size,), FLOAT32)], **options))


@pytest.mark.parametrize("size", [256, 257, 1000, 2**20 + 1])
def test_pooled_results_are_aligned_and_the_last_freed_comes_back_first(size):
    call = flat_call(copier([Type((size,), FLOAT32)]))
    x = np.arange(size, dtype=FLOAT32)
    (first,), (second,) = call(x), call(-x)
    places = address(first), address(second)
    assert places[0] % 64 == 0 and abs(places[0] - places[1]) >= x.nbytes
    np.testing.assert_array_equal(first, x)
    del first
    del second
    assert address(call(x)[0]) == places[1]


def test_a_view_keeps_its_block():
    call = flat_call(copier([Type((1000,), FLOAT32)]))
    view = call(np.ones(1000, FLOAT32))[0][10:]
    call(np.zeros(1000, FLOAT32))
    assert view.min() == 1


def test_idle_memory_is_bounded():
    call = maker(2**24)
    held = [call() for _ in range(20)]
    assert len({address(result) for (result,) in held}) == 20
    held.clear()
    assert memory_pool.idle_bytes() <= 2**30


@pytest.mark.parametrize(
    ("size", "arena", "message"),
    [
        (2**58, 0, r"1,152,921,504,606,846,976 bytes for a result of type f32\["),
        (1000, 2**59, "576,460,752,303,423,488 bytes for a program's"),
    ],
)
def test_running_out_raises_and_donates_nothing(size, arena, message):
    types = [Type((3,), FLOAT32)], [Type((size,), FLOAT32)]
    x = Concrete(np.ones(3, FLOAT32))
    with pytest.raises(MemoryError, match=message):
        flat_call(executable(lambda *_: None, *types, arena_bytes=arena), (0,))(x)
    assert x.tolist() == [1, 1, 1]
    assert maker(1000)()[0].shape == (1000,)


def test_concurrent_calls_have_arenas_of_their_own():
    def body(k, pointers, arena):
        arrivals = k.pointer(pointers, 0)
        k.atomic("add", arrivals, 1)
        with k.forever():  # Both calls are under way at once, so both released the GIL.
            k.leave_if(k.atomic("load", arrivals).equals(2))
        k.store(k.pointer(pointers, 1), arena)

    word = [Type((), INT64)]
    call = flat_call(executable(body, word, word, arena_bytes=64, scratch_bytes=640, is_long=True))
    arrivals, arenas = np.zeros((), INT64), []
    other = threading.Thread(target=lambda: arenas.extend(call(arrivals)))
    other.start()
    arenas.extend(call(arrivals))
    other.join()
    assert abs(arenas[0] - arenas[1]) >= 64 + 640 * thread_pool.thread_count()
    assert arenas[0] % 64 == arenas[1] % 64 == 0
