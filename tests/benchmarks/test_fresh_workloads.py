"""The fresh programs of the benchmark trace. None is compiled, and no peer is needed."""

import numpy as np
import pytest

import tracer
from benchmarks import frameworks
from benchmarks.programs import Training
from benchmarks.workloads import FRESH, GROUPS, WORKLOADS, kernels


def test_no_name_hides_another():
    names = [workload.name for group in [*GROUPS.values(), kernels.ALL] for workload in group]
    assert len(set(names)) == len(names) == len(WORKLOADS) + len(kernels.ALL)


@pytest.mark.parametrize("name", FRESH)
def test_a_program_keeps_the_float_width_of_its_inputs(name):
    ops = frameworks.load("tracer", "cpu", None)
    program = FRESH[name].make(ops, np.random.default_rng(0), FRESH[name].standard)
    if isinstance(program, Training):
        inputs = [*program.parameters, *program.data]
        result = tracer.eval_shape(program.loss, program.parameters, *program.data)
        assert result.shape == ()
    else:
        inputs = program.arguments
        result = tracer.eval_shape(program.function, *inputs)
    assert {x.dtype for x in inputs if x.dtype.kind == "f"} == {result.dtype}
