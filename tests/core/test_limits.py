"""Programs that are too large: each is refused, and the next call works."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.processes import run_python
from tracer.core import graph as limits
from tracer.core import tree


def test_an_array_has_at_most_64_axes():
    x = np.ones((1,) * 63 + (2,))
    assert tracer.jit(lambda x: x * tnp.arange(2))(x).ravel().tolist() == [0, 1]
    for function in (lambda x: x[None], lambda x: tnp.ones((1,) * 100_000)):
        with pytest.raises(tracer.ShapeError, match="at most 64 axes"):
            tracer.jit(function)(x)


def test_a_size_that_would_overflow_is_refused_while_tracing():
    with pytest.raises(MemoryError, match=f"{2**64:,}"):
        tracer.jit(lambda: (tnp.arange(2**32)[:, None] + tnp.arange(2**32)).sum())()
    with pytest.raises(MemoryError, match=f"{2**62:,}"):
        tnp.arange(2**62)


def test_an_endless_python_loop_is_refused(monkeypatch):
    def endless(x):
        while True:
            x = x + 1

    monkeypatch.setattr(limits, "MOST_OPERATIONS", 100)
    with pytest.raises(MemoryError, match=r"at most 100 operations(.|\n)*lax\.scan"):
        tracer.jit(endless)(1.0)


def test_calls_count_as_they_would_be_inlined(monkeypatch):
    monkeypatch.setattr(limits, "MOST_OPERATIONS", 100)
    function = tracer.jit(tnp.sin)
    for _ in range(25):
        function = tracer.jit(lambda x, inner=function: inner(inner(x)))
    with pytest.raises(MemoryError, match="at most 100 operations"):
        function(1.0)


def test_a_tree_that_doubles_at_each_level_is_refused(monkeypatch):
    monkeypatch.setattr(tree, "MAX_LEAVES", 100)
    doubling = [1.0]
    for _ in range(60):
        doubling = [doubling, doubling]
    with pytest.raises(ValueError, match="at most 100 leaves"):
        tracer.jit(lambda x: 1.0)(doubling)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tnp.polyint(x[:2], len(x)),
        lambda x: tnp.polyder(x, len(x)),
        lambda x: tnp.diff(x, len(x)),
        lambda x: tnp.array_split(x[:2], len(x)),
        tnp.unstack,
    ],
)
def test_a_huge_count_is_refused_before_its_loop(function):
    with pytest.raises(MemoryError, match="each of 1,000,000,000,000 steps or parts"):
        tracer.eval_shape(function, tracer.ShapeDtypeStruct((10**12,), float))


def test_a_deep_static_tuple_is_refused_before_it_is_hashed():
    deep = ()
    for _ in range(1000):
        deep = (deep,)
    with pytest.raises(ValueError, match="at most 200 levels"):
        tracer.jit(lambda deep: 1.0, static_argnums=0)(deep)


def test_an_argument_cannot_be_resized_during_a_call():
    held = [np.ones(4)]
    function = tracer.jit(lambda x: (tracer.debug.callback(lambda: held[0].resize(0)), x * 2))
    with pytest.raises(ValueError, match="cannot resize"):
        function(held[0])


UNDER_A_CAP = """
import resource
import numpy as np, tracer, tracer.numpy as tnp
from tracer import lax

def history(x):
    return lax.scan(lambda c, _: (tnp.sin(c), None), x, None, length=10**9)[0].sum()

x, double = tnp.ones(4), tracer.jit(lambda x: 2 * x)
double(x)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for function, size in [
    (lambda x: x[0] + tnp.zeros(2**28), "2,147,483,648 bytes for a result"),
    (tracer.grad(history), "32,000,000,"),
    (lambda x: x[0] + tnp.ones((2**15, 0)) @ tnp.ones((0, 2**15)), "8"),
    (lambda x: x[0] * np.broadcast_to(1.0, (2**15, 2**15)), "8.00 GiB"),
    (lambda x: sum(tnp.sort(x[i] * tnp.arange(2**59))[i] for i in range(4)), "intermediate"),
]:
    try:
        tracer.jit(function, donate_argnums=0)(x)
    except MemoryError as error:
        print(size in str(error) and double(x).tolist() == [2] * 4)
"""


def test_running_out_of_memory_gives_the_size_and_the_next_call_works():
    assert run_python(UNDER_A_CAP, TRACER_NUM_THREADS="1").split() == ["True"] * 5
