import numpy as np

import tracer
from tracer import lax
from tracer.control.compiled import backend
from tracer.transforms.interning import interned


def test_graphs_are_one_only_if_nothing_tells_them_apart():
    def loop(constant, reverse=False):
        return lambda x: lax.scan(lambda c, y: (c * constant + y, c), x[0], x, reverse=reverse)

    functions = [loop(0.0), loop(-0.0), loop(0.0, reverse=True), lambda x: x[0], lambda x: x[1]]
    functions += [lambda x: (x, -x), lambda x: (-x, x)]

    def graphs():
        arguments = np.ones(2), np.ones(3), np.ones(2, np.float32)
        return [interned(tracer.make_ir(f)(x)) for f in functions for x in arguments]

    first = graphs()
    assert graphs() == first
    assert len(set(first)) == len(first)


def test_a_loop_is_not_compiled_for_each_value_of_a_scalar_that_it_closes_over(monkeypatch):
    compiled, compile_graph = [], backend().compile_graph
    monkeypatch.setattr(
        backend(), "compile_graph", lambda *args: compiled.append(args) or compile_graph(*args)
    )

    def advance(time, step):
        return lax.fori_loop(0, 3, lambda i, x: x + time * (i + step), 0.0)

    times = [0.25 + step for step in range(5, 12)] + [-0.0, 5.25]
    assert [advance(t, n) for n, t in enumerate(times, 5)] == [
        t * (3 * n + 3) for n, t in enumerate(times, 5)
    ]
    assert len(compiled) == 2
