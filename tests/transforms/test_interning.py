import numpy as np

import tracer
from tracer import lax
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
