"""What transforms return goes through pickle, cloudpickle, joblib and multiprocessing."""

import copy
import inspect
import pickle
import subprocess
import sys
from typing import get_origin

import cloudpickle
import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tracer import checkpoint, grad, hessian, jacfwd, jacrev, jit, value_and_grad, vmap

X = np.array([0.5, 2.0])


def loss(x, y):
    return tnp.sum(tnp.sin(x) * y**2)


def twice(tangent, result, x, y):
    return 2 * tangent.sum()


def forward(x, y):
    return loss(x, y), y


def backward(y, cotangent):
    return 3 * y * cotangent, None


def with_jvps(function):
    custom = tracer.custom_jvp(function)
    custom.defjvps(twice, None)
    return custom


def with_vjp(function):
    custom = tracer.custom_vjp(function)
    custom.defvjp(forward, backward)
    return custom


TRANSFORMS = {
    "grad": lambda f: grad(f, (0, 1)),
    "value_and_grad": lambda f: value_and_grad(f, 1),
    "vmap": lambda f: vmap(f, (None, 0), axis_size=2),
    "jacfwd": lambda f: jacfwd(f, 1),
    "jacrev": jacrev,
    "hessian": hessian,
    "checkpoint": lambda f: grad(checkpoint(f, static_argnums=1)),
    "custom_jvp": lambda f: grad(with_jvps(f)),
    "custom_vjp": lambda f: grad(with_vjp(f)),
    "vectorize": lambda f: tnp.vectorize(f, excluded={1}),
    "jit of grad": lambda f: jit(grad(f)),
    "vmap of grad of jit": lambda f: vmap(grad(jit(f))),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transformed_function_can_be_pickled_if_its_function_can(transform):
    for pickler, function in (pickle, loss), (cloudpickle, lambda x, y: loss(x, y)):
        original = transform(function)
        restored = pickle.loads(pickler.dumps(original))
        assert (type(restored), restored.__name__) == (type(original), function.__name__)
        with tracer.disable_jit():
            np.testing.assert_equal(*[tracer.device_get(f(X, X + 1)) for f in (restored, original)])


def test_make_ir_can_be_pickled():
    assert "sin" in str(pickle.loads(pickle.dumps(tracer.make_ir(loss)))(X, X))


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_the_vocabulary_goes_by_name(pickler):
    stats = tracer.scipy.stats
    owners = [tracer, tracer.lax, tracer.nn, tracer.ops, tracer.optim, tracer.random, tnp]
    owners += [tnp.linalg, tracer.scipy.linalg, tracer.scipy.special, stats]
    owners += [getattr(stats, name) for name in stats.__all__]
    for owner in owners:
        for name in getattr(owner, "__all__", vars(owner)):
            function = getattr(owner, name)
            if not name.startswith("_") and callable(function) and not get_origin(function):
                assert pickle.loads(pickler.dumps(function)) is function, name


@vmap
def mapped(x):
    return 2 * x


@tracer.custom_jvp
def custom(x):
    return x


class Model:
    @checkpoint
    def method(self, x):
        """Add one."""
        return x + 1


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
@pytest.mark.parametrize("function", [mapped, custom, Model.method])
def test_a_decorated_function_goes_by_name(pickler, function):
    assert pickle.loads(pickler.dumps(function)) is copy.deepcopy(function) is function


def test_a_module_may_be_sent_by_value():
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    try:
        restored = pickle.loads(cloudpickle.dumps(mapped))
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[__name__])
    assert restored is not mapped and restored(X).tolist() == [1, 4]


def test_a_transformed_function_looks_and_binds_like_its_function():
    method = pickle.loads(pickle.dumps(Model().method))
    assert (method(1), method.__doc__, str(inspect.signature(method))) == (2, "Add one.", "(x)")


SCRIPT = """
import multiprocessing, pickle
import joblib
import tracer
from tracer.numpy import square

@tracer.jit(static_argnums=1)
def power(x, n=3):
    return x * power(x, n - 1) if n else 1.0

@tracer.custom_jvp
def steep(x):
    return square(x)

@steep.defjvp
def _(primals, tangents):
    return steep(*primals), 10 * tangents[0]

@tracer.grad
def slope(x):
    return power(x) + steep(x)

if __name__ == "__main__":
    assert pickle.loads(pickle.dumps(power)) is power
    functions = power, tracer.grad(power), tracer.grad(steep), slope
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*[pool.apply(function, [2.0]) for function in functions])
    (results,) = joblib.Parallel(2)([joblib.delayed(lambda fs: [f(2.0) for f in fs])(functions)])
    print(*results)
"""


def test_functions_of_a_script_reach_other_processes(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    output = subprocess.check_output([sys.executable, script], text=True, timeout=300)
    assert output == "8.0 12.0 10.0 22.0\n" * 2
