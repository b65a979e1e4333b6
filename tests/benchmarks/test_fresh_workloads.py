"""The fresh programs of the benchmark compile at small sizes, and agree with NumPy."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from benchmarks import frameworks
from benchmarks.programs import Training
from benchmarks.workloads import FRESH, GROUPS, WORKLOADS, kernels
from tests.checks import arrays, assert_close


def test_no_name_hides_another():
    names = [workload.name for group in [*GROUPS.values(), kernels.ALL] for workload in group]
    assert len(set(names)) == len(names) == len(WORKLOADS) + len(kernels.ALL)


@pytest.mark.parametrize("name", FRESH)
@pytest.mark.slow
def test_a_compiled_program_agrees_with_numpy_and_keeps_its_float_width(name):
    ops, size = frameworks.load("tracer", "cpu", None), max(2, FRESH[name].standard // 40)
    program = FRESH[name].make(ops, np.random.default_rng(0), size)
    if isinstance(program, Training):
        function, inputs = tracer.value_and_grad(program.loss), [program.parameters, *program.data]
    else:
        function, inputs = program.function, program.arguments
    inputs = tracer.tree.map(tnp.asarray, inputs)

    results = arrays(tracer.jit(function)(*inputs))
    with tracer.disable_jit():
        expected = function(*inputs)
    (dtype,) = {x.dtype for x in program.inputs if x.dtype.kind == "f"}
    assert all(x.dtype == dtype and np.isfinite(x).all() for x in results)
    assert_close(results, expected, 1e-4 if dtype == np.float32 else 1e-10)
