import numpy as np
import pytest

from tracer import primitives as prim
from tracer.core.dtypes import FLOAT64
from tracer.core.graph import Type
from tracer.core.tracing import Trace, build_graph
from tracer.eager import execution


@pytest.fixture
def graph():
    return build_graph(lambda x: [prim.add(x, x), x], [Type((3,), FLOAT64)])


def test_a_graph_is_compiled_once_and_runs_even_under_a_trace(graph):
    x = np.arange(6.0)[::2]
    program = execution.executable(graph)
    with Trace("test"):
        doubled, same = execution.run(graph, [x])
    assert doubled.tolist() == [0, 4, 8] and same.tolist() == [0, 2, 4]
    assert not np.shares_memory(same, x)
    assert execution.executable(graph) is program


def test_values_of_other_types_are_refused(graph):
    with pytest.raises(TypeError, match=r"\[f64\[3\]\], got \[f64\[4\]\]"):
        execution.run(graph, [np.ones(4)])
