import numpy as np
import pytest

import tracer
from tracer import ShapeDtypeStruct


def test_eval_shape_computes_nothing():
    huge = ShapeDtypeStruct((10**6, 10**6), np.float32)
    found = tracer.eval_shape(lambda a, *, by: {"y": (a @ a)[0] * by, "by": by}, huge, by=2.0)
    assert found == {
        "y": ShapeDtypeStruct([10**6], "float32"),
        "by": ShapeDtypeStruct((), np.float64, weak_type=True),
    }
    assert (found["y"].ndim, found["y"].size) == (1, 10**6)


def test_eval_shape_works_on_traced_values():
    def function(x):
        return x * tracer.eval_shape(lambda y: x[:, None] * y, x).size

    assert tracer.jit(function)(np.ones(2)).tolist() == [4, 4]


def test_a_bad_shape_is_refused():
    with pytest.raises(TypeError, match="sequence of integers"):
        ShapeDtypeStruct(3, np.float32)
    with pytest.raises(ValueError, match="negative"):
        ShapeDtypeStruct((-1,), np.float32)


def test_values_of_compile_time_outlive_the_trace_and_follow_what_they_read():
    settings, kept = {"size": 2}, []
    table = tracer.jit(lambda: tracer.numpy.arange(settings["size"]))

    @tracer.jit
    @tracer.named_scope("sum")
    def total(x):
        with tracer.ensure_compile_time_eval():
            kept.append(table())
        return x * kept[-1].sum()

    table()
    assert (total(1), kept[0].tolist()) == (1, [0, 1])
    settings["size"] = 4
    assert total(1) == 6
    with pytest.raises(tracer.ConcretizationError, match="got a traced one"):
        tracer.jit(tracer.ensure_compile_time_eval()(lambda x: x + 1))(1)
