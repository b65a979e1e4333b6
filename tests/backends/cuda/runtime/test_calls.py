"""Arguments, results, donation, faults and callbacks of calls on a GPU."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.backends.cuda.runtime.watching import (
    address,
    assert_on_gpu,
    first_gpu,
    on_gpu,
    runtime,
    uploads,
)
from tracer import jit, lax
from tracer.jit import api as jit_module

pytestmark = pytest.mark.gpu

X = np.arange(6.0)


def test_host_arguments_of_every_kind_and_size_arrive():
    add_one = jit(lambda *leaves: [x + 1 for x in leaves], backend="gpu")
    for seed in range(3):
        many = [np.full(100, seed + k, np.float64) for k in range(7)]  # more than travel inline
        wide = np.arange(1200.0).reshape(30, 40) + seed
        leaves = [seed, seed + 0.5, np.float32(seed), np.int8(seed), np.zeros((0, 2)), *many]
        leaves += [wide, wide.T, wide[::2, ::9], tnp.asarray(wide), tnp.ones(3), on_gpu(X + seed)]
        assert_on_gpu(add_one(*leaves), [np.asarray(x) + 1 for x in leaves])
    assert_on_gpu(add_one(X.astype(">f8")), X + 1)
    assert_on_gpu(jit(lambda flag: ~flag, backend="gpu")(True), np.False_)


def test_results_may_be_inputs_constants_repeats_empty_or_absent():
    function = jit(lambda x: (x, x, tnp.asarray(X**2), x[:0], 1.5), backend="gpu")
    for _ in range(2):
        results = function(X)
        assert_on_gpu(results, (X, X, X**2, X[:0], 1.5))
        assert [x.weak for x in results] == [False] * 4 + [True]
    assert jit(lambda x: None)(on_gpu(X)) is None


def test_the_dispatcher_tells_types_weakness_and_devices_apart(monkeypatch):
    double = jit(lambda tree: {"y": tree["x"] * np.float32(2)})
    leaves = [X, tnp.asarray(X), tracer.device_put(X, "cpu"), 1.0]
    leaves += map(on_gpu, [X, X[:3], X.astype(np.float32), np.array(1.0), 1.0])
    leaves += [tracer.device_put(X, device) for device in tracer.devices("gpu")[1:2]]
    first = [double({"x": x})["y"] for x in leaves]
    monkeypatch.delattr(jit_module._Caller, "_run")
    for x, expected in zip(leaves, first, strict=True):
        y = double({"x": x})["y"]
        assert (y.type, y.placement) == (expected.type, getattr(x, "placement", None))
        assert y.tolist() == (np.asarray(x) * 2).tolist()


def test_a_steady_call_is_one_replay_and_at_most_one_copy(standin):
    step = jit(lambda w, rate: [x - rate * x.sum() for x in w])
    w = on_gpu([X, X[:4]])
    for _ in range(3):
        w = step(w, 0.1)
    tracer.block_until_ready(w)
    standin.reset_counts()
    for rate in range(10):
        w = step(w, rate / 10)
    assert standin.count("graph_launches") == standin.count("copies_to_device") == 10
    assert standin.count("launches") == standin.count("allocations") == 0
    assert standin.count("kernels_run") == 0  # Nothing has waited.

    square = jit(lambda x: x * x)
    square(w[0])
    standin.reset_counts()
    square(w[0])
    assert standin.count("copies_to_device") == 0


@pytest.mark.parametrize("size", [4, 5000])
@pytest.mark.parametrize("is_page_locked", [False, True])
def test_a_numpy_argument_may_change_once_the_call_returns(size, is_page_locked):
    gpu, cuda = first_gpu(), runtime("driver").cuda
    values = gpu.within(cuda.pagelocked_empty, size, float) if is_page_locked else np.empty(size)
    double, results = jit(lambda x: x * 2, backend="gpu"), []
    for number in range(3):
        values[:] = number
        results += [double(values), on_gpu(values) * 2, on_gpu(1.0) * values * 2]
    values[:] = -1
    assert_on_gpu(results, [np.full(size, 2.0 * (number // 3)) for number in range(9)])


def test_a_host_array_is_uploaded_once(monkeypatch):
    data = tnp.asarray(np.arange(1000.0))
    loss = jit(lambda w, x: (w * x).sum(), backend="gpu")
    sizes = uploads(monkeypatch)
    for _ in range(3):
        assert float(loss(2.0, data)) == 999000
        assert float(tracer.grad(loss)(2.0, data)) == 499500
    assert sizes.count(data.nbytes) == 1


def test_the_cpu_does_not_overwrite_an_array_that_a_gpu_has_a_copy_of():
    total, increment = jit(tnp.sum, backend="gpu"), jit(lambda x: x + 1, donate_argnums=0)
    x = tnp.asarray(np.zeros(1000))
    for number in range(3):
        assert float(total(x)) == 1000 * number
        x = increment(x)


def test_a_donated_array_gives_its_memory():
    halve, x = jit(lambda x, y: (y.sum(), x / 2), donate_argnums=0), on_gpu(X)
    for _ in range(3):
        old, place = x, address(x)
        _, x = halve(old, X)
        assert address(x) == place and repr(old) == "Array(<donated>)"
        with pytest.raises(tracer.DonatedError):
            halve(old, X)
    assert_on_gpu(x, X / 8)


@pytest.mark.parametrize("share", [copy.copy, tnp.copy, on_gpu, lambda x: x.reshape(2, 3)])
def test_memory_that_another_array_sees_is_not_reused(share):
    negate = jit(lambda x: -x, donate_argnums=0)
    for donates_original in (True, False, True):
        x = on_gpu(X)
        donor, witness = (x, share(x)) if donates_original else (share(x), x)
        assert np.asarray(negate(donor)).ravel().tolist() == (-X).tolist()
        assert np.asarray(witness).ravel().tolist() == X.tolist()


@pytest.mark.parametrize("donated", [0, (0, 1)])
def test_a_repeated_argument_is_not_overwritten(donated):
    function = jit(lambda x, y: (x + 1, y[::-1] * 2), donate_argnums=donated)
    for _ in range(2):
        x = on_gpu(X)
        place = address(x)
        results = function(x, x)
        assert_on_gpu(results, (X + 1, X[::-1] * 2))
        assert place not in map(address, results)


def test_a_donated_host_array_is_invalidated_and_numpy_is_untouched():
    negate, x, plain = jit(lambda x: -x, donate_argnums=0, backend="gpu"), tnp.asarray(X), X.copy()
    assert_on_gpu([negate(x), negate(plain)], [-X, -X])
    assert repr(x) == "Array(<donated>)" and plain.tolist() == X.tolist()


def test_a_bad_index_raises_from_the_call_and_loses_nothing():
    bump, x = jit(lambda x, i: x.at[i].add(10), donate_argnums=0), on_gpu(X)
    for _ in range(2):
        with pytest.raises(IndexError, match="Index 9 is out of bounds for axis 0 with size 6"):
            bump(x, 9)
        x = bump(x, 1)
    assert_on_gpu(x, X + 20 * (X == 1))


def test_a_callback_that_raises_loses_nothing():
    def fail(x):
        raise KeyError("from the callback")

    function = jit(lambda x: x + tracer.pure_callback(fail, x, x), donate_argnums=0)
    x = on_gpu(X)
    for _ in range(2):
        with pytest.raises(KeyError, match="from the callback"):
            function(x)
    assert_on_gpu(x, X)


@pytest.mark.parametrize("uses_thread", [False, True])
def test_a_callback_may_call_its_own_function(uses_thread):
    def inner(n):
        if n == 0:
            return np.zeros(6)
        if not uses_thread:
            return np.asarray(nested(X * n, int(n) - 1))
        with ThreadPoolExecutor(1) as pool:
            return np.asarray(pool.submit(nested, X * n, int(n) - 1).result())

    nested = jit(lambda x, n: x + tracer.pure_callback(inner, x, n) + n, backend="gpu")
    assert_on_gpu(nested(X, 2), 4 * X + 3)


def test_effects_come_in_order_from_loops_and_branches():
    seen = []

    def body(carry):
        count, x = carry
        lax.cond(count % 2 == 0, lambda: tracer.debug.callback(seen.append, x.sum()), lambda: None)
        return count + 1, x * 2

    loop = jit(lambda x: lax.while_loop(lambda carry: carry[0] < 5, body, (0, x))[1])
    assert_on_gpu(loop(on_gpu(X)), X * 32)
    assert seen == [15, 60, 240]


def test_threads_share_a_function():
    step = jit(lambda x, i: x + x[i], backend="gpu")
    start = threading.Barrier(4)

    def work(number):
        x = np.full(300, float(number))
        start.wait()
        for _ in range(20):
            x = step(x, 1)
            with pytest.raises(IndexError, match=f"Index {300 + number} "):
                step(x, 300 + number)
        return x

    with ThreadPoolExecutor(4) as pool:
        assert_on_gpu(list(pool.map(work, range(4))), [np.full(300, n * 2.0**20) for n in range(4)])
