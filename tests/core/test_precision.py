"""`precision` reaches every product that stems from the one it was given for, and no other."""

import threading

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tracer import default_matmul_precision, grad, jit, lax, make_ir, vmap
from tracer.core.context import allows_tf32
from tracer.passes.pipeline import simplify

GENERATOR = np.random.default_rng(0)
X, W = GENERATOR.standard_normal((2, 16, 16), np.float32)
STACK = GENERATOR.standard_normal((20, 16, 16), np.float32)

FULL = [None, "highest", "float32", lax.Precision.HIGHEST]
REDUCED = [
    *("high", "tensorfloat32", "default", "bfloat16", "fastest"),
    *(lax.Precision.HIGH, lax.Precision.DEFAULT),
]
PRODUCTS = [tnp.matmul, tnp.dot, tnp.inner, tnp.vdot, tnp.tensordot, tracer.Array.dot]


def products(graph):
    for node in graph.nodes:
        if node.primitive.name == "dot":
            yield node
        for subgraph in node.subgraphs:
            yield from products(subgraph)


def flags(graph):
    return [node.params["tf32"] for node in products(graph)]


@pytest.mark.parametrize("precision", FULL + REDUCED)
def test_the_keyword_and_the_context_read_each_spelling(precision):
    expected = [precision in REDUCED]
    assert flags(make_ir(lambda x: tnp.matmul(x, x, precision=precision))(X)) == expected
    with default_matmul_precision(precision):
        assert flags(make_ir(lambda x: x @ x)(X)) == expected


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("x", [X, STACK[:16]], ids=["matrix", "stack"])
def test_the_keyword_overrides_the_context(product, x):
    def flag(precision):
        (only,) = flags(make_ir(lambda x: product(x, x, precision=precision))(x))
        return only

    given = "high", None, "highest"
    assert list(map(flag, given)) == [True, False, False]
    with default_matmul_precision("high"):
        assert list(map(flag, given)) == [True, True, False]


@pytest.mark.parametrize("dtype", [np.float64, np.int32, bool])
def test_only_float32_is_reduced(dtype):
    assert flags(make_ir(lambda x: tnp.dot(x, x, precision="high"))(X.astype(dtype))) == [False]


@pytest.mark.parametrize(
    ("precision", "error"), [("tf32", ValueError), (1, TypeError), (("high", "high"), TypeError)]
)
def test_another_precision_is_refused(precision, error):
    for product in PRODUCTS:
        with pytest.raises(error, match="tensorfloat32"):
            product(tnp.asarray(X), X, precision=precision)
    with pytest.raises(error, match="tensorfloat32"), default_matmul_precision(precision):
        pass


def test_contexts_nest_and_end_on_an_error():
    with pytest.raises(KeyError), default_matmul_precision("high"):
        with default_matmul_precision(None):
            assert not allows_tf32()
        assert allows_tf32()
        raise KeyError
    assert not allows_tf32()


def recurrence(product, w, xs):
    def step(state, x):
        return tnp.tanh(product(state, w) + product(x, w)), None

    return lax.scan(step, X, xs)[0].sum()


PROGRAMS = {
    "forward": lambda product, w: tracer.jvp(lambda w: product(w, w), (w,), (X,)),
    "reverse": lambda product, w: grad(lambda w: tnp.sin(product(w, w)).sum())(w),
    "masked": lambda product, w: grad(lambda w: tnp.sin(product(w, w))[:3].sum())(w),
    "batched": lambda product, w: vmap(product, (0, None))(STACK, w),
    "transposed": lambda product, w: product(w, X).T,
    "negated": lambda product, w: product(-w, X[:, :2]),
    "lifted": lambda product, w: grad(recurrence, 1)(product, w, STACK),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("precision", ["high", "highest"])
def test_transforms_keep_the_precision(name, precision):
    def product(a, b):
        return tnp.matmul(a, b, precision=precision)

    with default_matmul_precision("highest" if precision == "high" else "high"):
        graph = simplify(make_ir(lambda w: PROGRAMS[name](product, w))(W))
    assert set(flags(graph)) == {precision == "high"}
    if name == "lifted":
        assert any(node.primitive.name == "dot" for node in graph.nodes)


def test_products_that_differ_only_in_precision_stay_apart():
    graph = make_ir(lambda x: (tnp.dot(x, x, precision="high"), x @ x))(X)
    assert flags(simplify(graph)) == [True, False]


def test_multiply_then_sum_has_full_precision():
    with default_matmul_precision("high"):
        assert flags(simplify(make_ir(lambda a, b: (a[:, :, None] * b).sum(1))(X, W))) == [False]


def reporting():
    """A jitted function that gives the setting under which it was traced, and a list of those."""
    traces = []

    def function(x):
        traces.append(allows_tf32())
        return x + allows_tf32()

    return jit(function), traces


def test_jit_traces_once_for_each_setting():
    function, traces = reporting()
    for _ in range(3):
        assert function(0) == 0
        for precision in "high", "highest", "bfloat16":
            with default_matmul_precision(precision):
                assert function(0) == (precision != "highest")
    assert traces == [False, True]


def test_a_jitted_function_within_another_follows_the_context():
    inner, _ = reporting()

    def outer(x):
        with default_matmul_precision("high"):
            reduced = inner(x)
        return inner(x), reduced

    assert jit(outer)(0) == (0, 1)


def test_the_context_is_for_one_thread():
    function, _ = reporting()
    results = []
    with default_matmul_precision("high"):
        assert function(0) == 1
        thread = threading.Thread(target=lambda: results.extend([function(0), function(0)]))
        thread.start()
        thread.join()
        assert function(0) == 1
    assert results == [0, 0]


def test_the_cpu_ignores_the_setting():
    expected = jit(tnp.matmul)(X, W)
    with default_matmul_precision("high"):
        np.testing.assert_array_equal(jit(tnp.matmul)(X, W), expected)
        np.testing.assert_array_equal(tnp.matmul(X, W), X @ W)
