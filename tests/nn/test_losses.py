"""What the table of operations leaves out: extreme logits, reductions and bad labels."""

import numpy as np
import pytest

import tracer
from tests.checks import assert_same, eager_and_compiled
from tracer import nn
from tracer.core.errors import DTypeError, ShapeError

INF = np.inf
pytestmark = pytest.mark.filterwarnings("error")
PAIRED = [nn.binary_cross_entropy, nn.mean_squared_error, nn.mean_absolute_error, nn.huber_loss]


@eager_and_compiled
def test_a_label_out_of_range_raises(run):
    loss = run(tracer.grad(nn.cross_entropy))
    for label in -1, 3:
        with pytest.raises(IndexError, match=f"labels from 0 to 2, got {label}"):
            loss(np.zeros((2, 3)), np.array([0, label]))


def test_narrow_labels_may_have_more_classes_than_they_can_name():
    loss = nn.cross_entropy(np.zeros((2, 300)), np.array([0, 255], np.uint8))
    np.testing.assert_allclose(loss, np.log(300))


@pytest.mark.parametrize("labels", [np.array([1]), np.array([[0.0, 1, 0]]), np.array([[0, 1, 0]])])
def test_an_impossible_class_costs_nothing(labels):
    loss, slopes = tracer.value_and_grad(nn.cross_entropy)(np.array([[-INF, 0, 1000]]), labels)
    assert_same((loss, slopes), (np.array(1000.0), np.array([[0.0, -1, 1]])))


def test_binary_cross_entropy_keeps_its_digits():
    x, labels = np.array([-INF, INF, 40, -1000, 0]), np.array([0, 1, 1, 1, 1])
    terms = nn.binary_cross_entropy(x, labels, reduction="none")
    np.testing.assert_allclose(terms, [0, 0, np.exp(-40), 1000, np.log(2)], rtol=1e-15)
    slopes = tracer.grad(nn.binary_cross_entropy)(x, labels, reduction="sum")
    np.testing.assert_allclose(slopes, [0, 0, -np.exp(-40), -1, -0.5], rtol=1e-15)
    with pytest.raises(ValueError, match="labels from 0 to 1"):
        nn.binary_cross_entropy(x, -labels)


@pytest.mark.parametrize("loss", [*PAIRED, nn.cross_entropy])
def test_targets_neither_widen_nor_broadcast(loss):
    y = np.ones((3, 2), np.float32)
    assert loss(y, np.ones((3, 2))).dtype == np.float32
    for shape in (3, 1), (2,), ():
        with pytest.raises(ShapeError, match=loss.__name__):
            loss(y, np.ones(shape, int))
    with pytest.raises(ValueError, match="reduction"):
        loss(y, y, reduction="total")


def test_cross_entropy_refuses_what_is_not_classification():
    with pytest.raises(DTypeError, match="integer labels"):
        nn.cross_entropy(np.ones((3, 2)), np.ones(3))
    with pytest.raises(ShapeError, match="binary_cross_entropy"):
        nn.cross_entropy(np.ones((3, 1)), np.zeros(3, int))
