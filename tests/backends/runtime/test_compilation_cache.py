"""A program found on disk is the one that compiling would give, with today's callbacks."""

import sys

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tracer import lax
from tracer.backends.cpu import pipeline as compiler
from tracer.backends.cpu.runtime import loading
from tracer.backends.cuda import pipeline as gpu_compiler
from tracer.backends.cuda.target import Target
from tracer.backends.runtime.compilation_cache import PortableFingerprint
from tracer.core.primitive import REGISTRY, Kind, Primitive
from tracer.core.tracing import apply

X = np.arange(1.0, 9.0)
LARGE = np.arange(5000.0)


@pytest.fixture
def planned(cache_folder, monkeypatch):
    """The graphs that were not found."""
    graphs, plan = [], compiler.plan
    monkeypatch.setattr(compiler, "plan", lambda *given: graphs.append(given[0]) or plan(*given))
    return graphs


def program(log, table):
    def function(x, index):
        tracer.debug.callback(log.append, x[index])
        carried = lax.scan(lambda total, y: (total + y, None), 0.0, x * (tnp.arange(8) + X))[0]
        return tnp.sort(-x) @ tnp.linalg.cholesky(tnp.diag(x)), (table * carried)[::999]

    return function


def test_a_program_is_found_and_given_the_present_callbacks_and_constants(planned, cache_folder):
    logs, table = ([], []), np.arange(50_000.0)
    first, second = (tracer.jit(program(log, table)) for log in logs)
    np.testing.assert_equal(tracer.device_get(first(X, 1)), tracer.device_get(second(X, 2)))
    assert len(planned) == 1 and logs == ([2], [3])
    assert max(path.stat().st_size for path in cache_folder.iterdir()) < table.nbytes / 4
    with pytest.raises(IndexError, match="Index 8 is out of bounds"):
        second(X, 8)


def test_settings_and_donation_are_in_the_key(planned, monkeypatch):
    def compile_anew(*donated):
        loading.compile_graph(tracer.make_ir(tnp.negative)(X), donated)
        return len(planned)

    assert [compile_anew(), compile_anew(), compile_anew(0)] == [1, 1, 2]
    monkeypatch.setenv("TRACER_CHECK", "1")
    assert compile_anew() == 3
    monkeypatch.delenv("TRACER_CHECK")
    monkeypatch.setenv("TRACER_CACHE_MB", "0")
    assert compile_anew() == 4


def test_what_changes_a_folded_constant_is_in_the_key(planned, monkeypatch):
    def compile_anew():
        loading.compile_graph(tracer.make_ir(tnp.negative)(X))
        return len(planned)

    assert [compile_anew(), compile_anew()] == [1, 1]
    monkeypatch.setitem(np._core._multiarray_umath.__cpu_features__, "AVX2", None)
    assert compile_anew() == 2
    # Half of this is zero, as half of the least normal float is where denormals are flushed.
    monkeypatch.setattr(sys, "float_info", type("Flushing", (), {"min": 5e-324}))
    assert compile_anew() == 3


def test_a_program_with_a_primitive_from_elsewhere_is_not_kept(cache_folder, monkeypatch):
    def times(n):
        scale = Primitive(
            "scale", lambda x: x, None, kind=Kind.ALGORITHM, expand=lambda x, platform: x * n
        )
        return tracer.jit(lambda x: apply(scale, [x], {})[0])(1.0)

    monkeypatch.setitem(REGISTRY, "scale", None)
    assert [times(2), times(3)] == [2, 3]


def square(is_by_columns):
    rows = LARGE[:16].reshape(4, 4)
    return tnp.asarray(rows.T.copy()).T if is_by_columns else tnp.asarray(rows)


def calling(first, second):
    return lambda x: tracer.pure_callback(first, x, x) + tracer.pure_callback(second, x, x + 0 * x)


def changed(array, place):
    return np.where(np.arange(len(array)) == place, -1, array)


@pytest.mark.parametrize(
    ("make", "first", "second"),
    [
        (lambda c: lambda x: x * c, 0.0, -0.0),
        (lambda c: lambda x: x * c, np.nan, -np.nan),
        (lambda c: lambda x: x.astype(c), np.int64, np.uint64),
        (lambda c: lambda x: x[0] * changed(LARGE, c), 2500, 2501),
        (lambda c: lambda x: lax.scan(lambda t, y: (t * c + y, t), 0.0, x), 2.0, 3.0),
        (lambda c: lambda x: lax.scan(lambda t, y: (t + y, t), 0.0, x, reverse=c), False, True),
        (lambda c: tracer.checkpoint(tracer.jit(lambda x: x**c)), 3, 4),
        (lambda c: lambda x: (x + 1, x + 2)[::c], 1, -1),
        (lambda a: lambda x: x[:4] * a, square(False), square(True)),
        (lambda c: calling(np.sin, c), np.sin, np.cos),
    ],
)
def test_any_difference_changes_the_fingerprint(make, first, second):
    graphs = [tracer.make_ir(make(value))(X) for value in (first, first, second)]
    one, again, other = (PortableFingerprint().of_graph(graph) for graph in graphs)
    assert one == again != other


def test_ptx_is_found_too(cache_folder, monkeypatch):
    def compile_anew(log):
        graph = tracer.make_ir(program(log, LARGE))(X, 1)
        return gpu_compiler.compile_graph(graph, (), Target(90, 132))

    first = compile_anew([])
    monkeypatch.delattr(gpu_compiler, "plan")
    second = compile_anew(log := [])
    assert (first.ptx, repr(first.steps)) == (second.ptx, repr(second.steps))
    np.testing.assert_equal(first.constants, second.constants)
    (printing,) = [x for x in second.callbacks if "append" in repr(x.function)]
    printing.function(np.array(5.0))
    assert log == [5]
