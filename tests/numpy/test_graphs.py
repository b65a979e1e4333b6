"""The vocabulary records few nodes, and the ones that the compiler handles best."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import primitives_of


@pytest.mark.parametrize("product", [tnp.matmul, tnp.dot])
@pytest.mark.parametrize(
    "shapes",
    [
        ((4,), (4,)),
        ((3, 4), (4,)),
        ((3, 4), (4, 5)),
        ((2, 3, 4), (4, 5)),
        ((3, 4), (2, 4, 5)),
        ((2, 3, 4), (2, 4, 5)),
    ],
)
def test_a_product_is_one_node(product, shapes):
    assert primitives_of(product, *map(np.ones, shapes)) == ["dot"]


def test_a_broadcast_batch_is_not_repeated():
    assert primitives_of(tnp.matmul, np.ones((1, 3, 4)), np.ones((2, 4, 5))) == ["reshape", "dot"]


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: x**2, ["integer_pow"]),
        (lambda x: x**-3.0, ["integer_pow"]),
        (lambda x: x**0.5, ["sqrt"]),
        (lambda x: x * 2, ["broadcast", "mul"]),
        (lambda x: x / np.float64(2), ["broadcast", "div"]),
        (lambda x: x > 0, ["broadcast", "less"]),
        (lambda x: x.sum(), ["reduce_sum"]),
        (lambda x: x.mean(), ["reduce_sum", "div"]),
        (lambda x: tnp.pad(x, 1), ["pad"]),
        (lambda x: tnp.asarray(x).astype("f4").reshape(-1).T, []),
    ],
)
def test_no_needless_nodes(function, names):
    assert primitives_of(function, np.ones(3, np.float32)) == names


def test_regular_arrays_stay_symbolic():
    def create():
        return tnp.zeros(99), tnp.eye(99), tnp.arange(1, 99), tnp.linspace(0, 1), tnp.tri(99)

    nodes = tracer.make_ir(create)().nodes
    assert {node.output.type.size for node in nodes if node.primitive.name == "constant"} == {1}
