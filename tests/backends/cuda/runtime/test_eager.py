"""Outside `jit`, GPU arrays stay on the GPU."""

import copy
import pickle

import numpy as np
import pytest
import scipy.optimize

import tracer
import tracer.numpy as tnp
from tests.backends.cuda.runtime.watching import (
    assert_on_gpu,
    compilations,
    downloads,
    on_gpu,
    uploads,
)
from tracer import grad, jit, lax, nn, random, vmap

pytestmark = pytest.mark.gpu

X = np.arange(12.0).reshape(3, 4) / 7
ONES = np.ones((3, 4))


def with_custom_rules(x):
    scale = tracer.custom_vjp(lambda w: w * x)
    scale.defvjp(lambda w: (w * x, None), lambda _, g: (3 * g * x,))
    shift = tracer.custom_jvp(lambda w: w + x)
    shift.defjvp(lambda w, t: (shift(*w), t[0] * x))
    return grad(lambda w: shift(scale(w)).sum())(ONES), scale(ONES)


CASES = {
    "operators": lambda x: (2 * x - x / 3) ** 2 @ x.T,
    "host operands": lambda x: X[0] + tnp.ones((3, 1)) * x - X,
    "numpy": lambda x: (np.exp(x), np.sum(x, 1), np.where(x > 1, x, 0), np.add.reduce(x)),
    "joining": lambda x: (np.concatenate([x, X]), tnp.array([x[0], X[1]]), tnp.pad(x, 1)),
    "reductions": lambda x: (x.mean(), x.argmax(0), x.sum(()), nn.softmax(x), (x > 1).any()),
    "slices": lambda x: (x[1], x[-1, 2], x[::-1, 1::2], x[:, 3:0:-2], x[1:1], list(x), x[None]),
    "gathers": lambda x: (x[[0, 2], [1, 3]], x[x.argmax(0)], tnp.asarray(X)[x.argmin(0)]),
    "updates": lambda x: (x.at[1].set(5), x.at[x > 1].set(0), x.at[[0, 0], 1:].add(x[0, 1:])),
    "dtypes": lambda x: (x.astype(np.int8) + 1, x.view(np.int64), x.astype(np.float32) * 0.5),
    "copies": lambda x: (x.copy(), copy.deepcopy(x), x**1, +x, lax.stop_gradient(x), tnp.array(x)),
    "grad": lambda x: grad(lambda x: tnp.tanh(x[1:]).sum())(x),
    "constant grads": lambda x: (grad(lambda x, y: x.sum(), (0, 1))(x, x), grad(jit(tnp.sum))(x)),
    "linear maps": lambda x: (
        tracer.jvp(jit(tnp.sum), (x,), (X,)),
        tracer.linearize(tnp.sum, x)[1](X),
    ),
    "grad of a closure": lambda x: grad(lambda w: tnp.sin(w * x).sum())(ONES),
    "grad of jit": lambda x: grad(jit(lambda w, x: tnp.sin(w * x).sum()))(ONES, x),
    "jit of a closure": lambda x: jit(lambda w: w * x + jit(lambda: x.sum())())(ONES),
    "vmap": lambda x: (vmap(lambda row: row @ x[0])(x), vmap(jit(tnp.cos))(x)),
    "jvp": lambda x: tracer.jvp(lambda w: tnp.exp(w * x), (ONES,), (X,)),
    "jacobian": lambda x: tracer.jacrev(tnp.sin)(x[0]),
    "checkpoint": lambda x: grad(tracer.checkpoint(lambda w: tnp.exp(w * x).sum()))(ONES),
    "custom rules": with_custom_rules,
    "scan": lambda x: lax.scan(lambda total, row: (total + row, total), X[0], x),
    "loop of a closure": lambda x: lax.fori_loop(0, 3, lambda i, total: total + x[i], X[0]),
    "grad of scan": lambda x: grad(lambda x: lax.scan(lambda a, b: (a * b, a), X[1], x)[0].sum())(
        x
    ),
    "cond": lambda x: lax.cond(x.sum() > 0, lambda: x * 2, lambda: -x),
}


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_the_cpu_and_copies_no_array_to_the_host(name, monkeypatch):
    expected, sizes = CASES[name](tnp.asarray(X)), downloads(monkeypatch)
    found = CASES[name](on_gpu(X))
    assert sizes == []
    assert_on_gpu(found, expected)


@pytest.mark.parametrize("name", CASES)
def test_a_committed_array_stays_on_the_cpu_likewise(name):
    expected, found = CASES[name](tnp.asarray(X)), CASES[name](tracer.device_put(X, "cpu"))
    for got, wanted in zip(*map(tracer.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(np.asarray(got), np.asarray(wanted))
        assert name == "numpy" or name == "joining" or got.placement == tracer.Device("cpu")


def test_a_gpu_key_gives_the_cpus_numbers_on_the_gpu(monkeypatch):
    def draw(key):
        first, second = random.split(random.fold_in(key, 3))
        return random.bits(first, (5,)), random.normal(second, (2, 2))

    expected, key, sizes = draw(random.key(1)), on_gpu(random.key(1)), downloads(monkeypatch)
    found = draw(key)
    assert sizes == []
    assert_on_gpu(found, expected)


def test_pythons_if_under_grad_fetches_only_its_condition(monkeypatch):
    x, sizes = on_gpu(X), downloads(monkeypatch)
    found = grad(lambda x: (x * x).sum() if x.max() > 1 else x.sum())(x)
    assert sizes == [1]
    assert_on_gpu(found, 2 * X)


def test_a_scalars_value_compiles_nothing(monkeypatch):
    def work(x, i):
        return x * (i + 0.5), x > i, x[i], x[i, i : i + 2], x.at[i].set(i), x.at[:, i].add(1.5 * i)

    x = on_gpu(X)
    work(x, 1)
    graphs = compilations(monkeypatch)
    for i in range(3):
        assert_on_gpu(work(x, i), work(tnp.asarray(X), i))
    assert graphs == []


def test_a_broadcast_operand_is_not_uploaded_whole(monkeypatch):
    x, sizes = on_gpu(np.ones((200, 200))), uploads(monkeypatch)
    found = tnp.where(x > 0, x + 1, tnp.zeros(x.shape)) * np.arange(200.0)
    assert sizes == [1600]
    assert_on_gpu(found, np.full((200, 200), 2) * np.arange(200.0))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + np.ones(5),
        lambda x: x @ x,
        lambda x: x & x,
        lambda x: x[7],
        lambda x: x[x.argmax(0) + 5],
        lambda x: x.reshape(5),
        lambda x: x.astype(np.uint8) + 300,
        lambda x: bool(x),
    ],
)
def test_errors_are_the_cpus(mistake):
    with pytest.raises((TypeError, ValueError, IndexError, OverflowError)) as on_cpu:
        mistake(tnp.asarray(X))
    with pytest.raises(on_cpu.type) as found:
        mistake(on_gpu(X))
    assert str(found.value) == str(on_cpu.value)


def test_masks_callbacks_and_numpys_other_functions_work():
    x = on_gpu(X)
    assert_on_gpu(x[x > 1], X[X > 1])
    assert_on_gpu(tracer.pure_callback(np.sort, x, -x), np.sort(-X))
    assert np.array_equal(np.cumsum(x), np.cumsum(X))


def test_scipy_can_optimise_a_function_on_the_gpu():
    def residuals(x):
        return x**2 - 4

    cost = jit(tracer.value_and_grad(lambda x: (residuals(x) ** 2).sum()), backend="gpu")
    compiled = [jit(f, backend="gpu") for f in (residuals, tracer.jacfwd(residuals))]
    for found in (
        scipy.optimize.minimize(cost, np.ones(2), jac=True, method="L-BFGS-B"),
        scipy.optimize.least_squares(compiled[0], np.ones(2), compiled[1]),
    ):
        assert type(found.x) is np.ndarray
        np.testing.assert_allclose(abs(found.x), 2, rtol=1e-3)
    assert_on_gpu(tnp.atleast_3d(on_gpu(X)), X[..., None])


def test_an_array_behaves_as_a_value():
    x, half = on_gpu(np.arange(3, dtype=np.int8)), on_gpu(0.5)
    assert repr(x) == "Array([0, 1, 2], dtype=int8, device=gpu:0)" and str(x) == "[0 1 2]"
    assert repr(half) == "Array(0.5, dtype=float64, weak=True, device=gpu:0)"
    assert (x.tolist(), x.item(1), int(x[2]), bool(x[0])) == ([0, 1, 2], 1, 2, False)
    assert f"{half:.2f}" == "0.50" and half.block_until_ready() is half
    assert list(map(repr, pickle.loads(pickle.dumps([x, half])))) == [repr(x), repr(half)]
    assert np.array(x).flags.writeable and not np.asarray(x).flags.writeable
    with pytest.raises(ValueError, match="cannot share the memory of an array on gpu:0"):
        np.asarray(x, copy=False)
    large = np.arange(30000.0).reshape(100, 300).T
    assert np.array_equal(np.asarray(on_gpu(large)), large)
