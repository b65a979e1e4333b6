import numpy as np
import pytest

import tracer
from tests.debug.lines import line_of
from tracer import ShapeDtypeStruct, jit

W, X = ShapeDtypeStruct((8, 4), "float32"), ShapeDtypeStruct((16, 8), "float32")


def layer(w, x):
    product = x @ w
    return jit(np.maximum)(product * 1, 0)


def test_every_form_from_shapes_alone():
    lowered = jit(layer).lower(W, x=X)
    assert "call(" in repr(lowered.graph)
    assert repr(lowered.simplified).startswith("graph(w: f32[8,4], x: f32[16,8]):")
    assert "call(" not in repr(lowered.simplified)
    lines = f"{line_of(layer, 'x @ w')}, {line_of(layer, 'maximum')}"
    assert f": dot, maximum at {lines}\n" in lowered.kernels()
    assert "@program(" in lowered.llvm_ir().replace('"', "")
    assert "program:" in lowered.assembly()
    assert ".target sm_90" in lowered.ptx()
    assert lowered.kernels() in str(lowered)


def test_a_call_for_a_gpu_shows_the_gpu_s_forms():
    lowered = jit(layer, backend="gpu").lower(W, X)
    assert "ptx_kernel" in lowered.llvm_ir()
    assert lowered.assembly() == lowered.ptx()
    assert lowered.kernels().startswith("grid 1")
    assert lowered.memory().results == 16 * 4 * 4


def test_memory_is_planned_without_being_taken():
    huge = ShapeDtypeStruct((2**20, 2**20), "float32")
    memory = jit(lambda x: x + 1).lower(huge).memory()
    assert memory == (2**42, 0, 2**42, 0)
    assert jit(lambda x: x + 1, donate_argnums=0).lower(huge).memory().total == 2**42
    square = ShapeDtypeStruct((64, 64), "float32")
    assert jit(lambda x: np.linalg.cholesky(x).sum()).lower(square).memory().temporaries >= 2**14


def test_lowering_shares_its_trace_with_calls_and_runs_nothing(capsys):
    @jit(static_argnums=1)
    def function(x, n):
        print("traced")
        tracer.debug.print("ran")
        return x * n

    function.lower(ShapeDtypeStruct((2,), float), 3).kernels()
    assert function(np.ones(2), 3).tolist() == [3, 3]
    assert capsys.readouterr().out == "traced\nran\n"
    with pytest.raises(TypeError, match="cannot trace the argument `x`"):
        function.lower("text", 3)


def test_a_call_that_is_compiled_ahead_takes_its_traced_arguments_and_compiles_no_more(monkeypatch):
    def scaled(power, x, *, by, label):
        return {label: x**power * by}

    function = jit(scaled, static_argnums=0, static_argnames="label", donate_argnums=1)
    compiled = function.lower(2, X, by=3.0, label="y").compile()
    monkeypatch.delattr("tracer.backends.cpu.backend.compile_graph")
    x = tracer.numpy.full(X.shape, 2, X.dtype)
    assert (compiled(x, by=5.0)["y"] == 20).all()
    assert repr(x) == "Array(<donated>)"
    assert compiled.memory_analysis().argument_size_in_bytes == 16 * 8 * 4 + 8
    assert "mul" in compiled.as_text()
    with pytest.raises(tracer.ShapeError, match=r"compiled for arrays of the types \[f32\[16,8\]"):
        compiled(np.ones(2, X.dtype), by=5.0)
    with pytest.raises(TypeError, match="Leave out static arguments"):
        compiled(2, np.ones(X.shape, X.dtype), by=5.0)
