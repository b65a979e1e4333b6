"""Which device a call runs on, and moving arrays between devices."""

import pickle

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.processes import run_python
from tracer import Device, device_put, grad, jit, lax, vmap
from tracer.jit import api as jit_module

CPU, GPU = Device("cpu"), Device("gpu", 0)
X = np.arange(3.0)


def test_the_cpu_is_the_default():
    assert tracer.default_backend() == "cpu"
    assert tracer.devices() == tracer.devices("cpu") == [CPU] == [tnp.ones(2).device]
    assert (str(CPU), repr(Device("gpu", 1))) == ("cpu", "Device(gpu:1)")


@pytest.mark.parametrize("name", ["tpu", "cuda", "GPU", "gpu:", "gpu:-1", "cpu:1", "", 0])
def test_other_names_are_refused(name):
    for use in (lambda: jit(tnp.sin, backend=name), lambda: device_put(X, name)):
        with pytest.raises((ValueError, TypeError), match='must be "cpu", "gpu"'):
            use()
    with pytest.raises(ValueError, match='must be "cpu", "gpu" or None'):
        tracer.devices(name)


def test_a_bad_setting_is_refused():
    script = "try:\n import tracer\nexcept ValueError as error:\n print(error)"
    assert run_python(script, TRACER_BACKEND="cuda").startswith('TRACER_BACKEND must be "cpu"')


@pytest.mark.parametrize("device", [None, "cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_tree_is_copied_there_and_back(device):
    source = X.copy()
    there = device_put({"x": source, "rest": (2, None, tnp.ones(2, np.int8))}, device)
    source[:] = -1
    assert {x.device.platform for x in tracer.tree.leaves(there)} == {device or "cpu"}
    assert there["rest"][0].weak
    back = tracer.device_get(there | {"name": "kept"})
    assert type(back["x"]) is np.ndarray and back["x"].tolist() == X.tolist()
    assert back["name"] == "kept" and back["rest"][2].dtype == np.int8
    with pytest.raises(TypeError, match=r"`device_put` cannot move `x\['name'\]`"):
        device_put({"name": "text"}, device)


def test_what_comes_of_a_committed_array_is_committed(monkeypatch):
    add, x = jit(tnp.add), device_put(X, "cpu")
    results = [x + 1, add(X, x), grad(jit(tnp.sum))(x), pickle.loads(pickle.dumps(x))]
    assert {y.placement for y in [*results, jit(tnp.sin, backend="cpu")(X)]} == {CPU}
    assert add(X, X).placement is None and device_put(X).placement is None
    monkeypatch.delattr(jit_module._Caller, "_run")
    assert [add(X, y).placement for y in (x, tnp.asarray(X), x, X)] == [CPU, None, CPU, None]


def test_a_committed_array_is_donated():
    double, x = jit(lambda x: x * 2, donate_argnums=0), device_put(X, "cpu")
    for _ in range(3):
        old, place = x, np.asarray(x).ctypes.data
        x = double(old)
        assert repr(old) == "Array(<donated>)" and np.asarray(x).ctypes.data == place
    assert x.tolist() == [0, 8, 16]


def test_a_traced_array_has_no_device():
    assert jit(lambda x: x.device)(X) is None
    assert jit(lambda x: tnp.ones(2, device=x.device))(X).tolist() == [1, 1]


def test_from_dlpack_copies_a_host_array():
    source = X.copy()
    x = tnp.from_dlpack(source)
    source[:] = 0
    assert x.tolist() == X.tolist() and x.placement is None
    with pytest.raises(TypeError, match="needs an array with `__dlpack__`"):
        tnp.from_dlpack([1.0])


@pytest.mark.gpu
def test_transforms_of_a_function_keep_its_backend():
    total = jit(lambda x: tnp.sin(x).sum(), backend="gpu")
    results = [
        total(X),
        pickle.loads(pickle.dumps(jit(tnp.sin, backend=GPU)))(X),
        grad(total)(X),
        vmap(total)(X),
        tracer.jvp(total, (X,), (X,))[1],
        jit(lambda x: total(x) + 1)(X),
        jit(grad(lambda x: total(tnp.exp(x))))(X),
        lax.scan(lambda carry, x: (carry + total(x), None), 0.0, X)[0],
        jit(lambda x: device_put(x, "gpu") + 1)(X),
    ]
    assert [x.device for x in results] == [GPU] * len(results)
    np.testing.assert_allclose(np.asarray(results[2]), np.cos(X))
    assert jit(total.__wrapped__)(X).device == CPU


@pytest.mark.gpu
def test_a_closure_keeps_its_array_and_is_traced_once():
    traces, w = [], device_put(X, "gpu")
    scale = jit(lambda x: traces.append(x) or x * w)
    assert [scale(x).tolist() for x in (1.0, 2.0)] == [[0, 1, 2], [0, 2, 4]] and len(traces) == 1
    jit(lambda w: -w, donate_argnums=0)(w)
    assert scale(3.0).tolist() == [0, 3, 6]
    w = device_put(-X, "gpu")
    assert scale(3.0).tolist() == [0, -3, -6] and scale(3.0).device == GPU


@pytest.mark.gpu
def test_devices_that_disagree_are_named():
    here, there = device_put(X, "cpu"), device_put(X, "gpu")
    for mistake, message in [
        (
            lambda: jit(lambda p, x: p["w"] * x)({"w": there}, x=here),
            r"`p\['w'\]` is on gpu:0 and `x` is on cpu",
        ),
        (lambda: jit(lambda x: x * there)(here), "an array that it closes over is on gpu:0"),
        (lambda: jit(lambda x: x, backend="gpu")(here), 'run on "gpu", but `x` is on cpu'),
        (lambda: jit(lambda x: x, backend="cpu")(there), 'run on "cpu", but `x` is on gpu:0'),
        (lambda: here + there, r"operand 0 \(f64\[3\]\) is on cpu and operand 1"),
        (lambda: grad(jit(tnp.dot))(here, there), "on one device"),
        (lambda: lax.scan(lambda a, b: (a + b, None), here, there), "on one device"),
        (lambda: jit(jit(tnp.sin, backend="gpu"), backend="cpu")(X), "its parts ask for"),
    ]:
        with pytest.raises(ValueError, match=f"(?s){message}.*device_put"):
            mistake()
    with pytest.raises(ValueError, match="There is no gpu:99"):
        device_put(X, "gpu:99")


@pytest.mark.gpu
def test_a_second_gpu():
    if len(tracer.devices("gpu")) < 2:
        pytest.skip("needs two GPUs")
    first, second = device_put(X, "gpu"), device_put(device_put(X, "gpu"), "gpu:1")
    results = [jit(tnp.sin, backend="gpu")(second), second + 1, device_put(second, "gpu")]
    assert {x.device for x in [*results, device_put(second)]} == {Device("gpu", 1)}
    assert results[1].tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="is on gpu:0 and `y` is on gpu:1"):
        jit(lambda x, y: x + y)(first, second)


@pytest.mark.gpu
def test_the_setting_moves_all_that_is_compiled_and_unplaced():
    script = """
import tracer, tracer.numpy as tnp
from tracer import grad, jit, lax, random
x = tnp.ones(3)
print(tracer.default_backend(), tracer.devices()[0])
for y in [
    jit(tnp.sin)(x), grad(jit(tnp.sum))(x), lax.fori_loop(0, 2, lambda i, x: x + i, x),
    random.normal(random.key(0)), tracer.device_put(x),
    x + 1, jit(tnp.sin, backend="cpu")(x), jit(tnp.sin)(tracer.device_put(x, "cpu")),
]:
    print(y.device)
"""
    assert run_python(script, TRACER_BACKEND="gpu").split() == ["gpu"] + ["gpu:0"] * 6 + ["cpu"] * 3
