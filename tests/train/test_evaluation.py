import numpy as np
import pytest

import tracer
from tests.checks import assert_close, eager_and_compiled, on_each_backend
from tests.train.problems import X, Y, linear, noisy
from tracer import nn, train


@on_each_backend
def test_a_short_batch_counts_for_its_size(backend):
    model, x, y = noisy(), X[:11], Y[:11]
    placed = tracer.device_put((x, y), backend)
    scores = train.evaluate(model, nn.cross_entropy, *placed, batch_size=8)
    assert scores == {"loss": pytest.approx(float(nn.cross_entropy(model(x), y)), 1e-6)}


def test_predict_joins_each_output():
    model = nn.Sequential(linear(), lambda logits: {"all": logits, "first": logits[:, 0]})
    outputs = train.predict(model, X[:11], batch_size=8)
    assert type(outputs["first"]) is np.ndarray
    assert_close(outputs, model(X[:11]), 1e-6)
    with pytest.raises(tracer.ShapeError, match="one row for each example"):
        train.predict(nn.Sequential(np.sum), X)


@pytest.mark.parametrize("x", [X.tolist(), np.asfortranarray(X, float), X.astype(">f8")])
def test_whatever_numpy_converts_is_data(x):
    assert_close(train.predict(nn.Sequential(np.negative), x), -X.astype(float), 0)


@pytest.mark.parametrize(
    ("logits", "labels"),
    [
        ([[2, 1], [0, 1], [0, 1], [3, 1]], [0, 1, 1, 1]),
        ([[2, 1], [0, 1], [0, 1], [3, 1]], np.eye(2)[[0, 1, 1, 1]]),
        ([[[2, 1], [0, 1]], [[0, 1], [3, 1]]], [[0, 1], [1, 1]]),
        ([[2, 1], [0, 1], [0, 1], [3, 1]], 0.9 * np.eye(2)[[0, 1, 1, 1]] + 0.05),
        ([-1, 0.2, 3, -2], [0, 1, 1, 1]),
        ([-1, 0.2, 3, -2], [-1, 1, 1, 1]),
        ([[-1], [0.2], [3], [-2]], [0, 1, 1, 1]),
        ([[-1], [0.2], [3], [-2]], [[0], [1], [1], [1]]),
    ],
)
def test_accuracy(logits, labels):
    assert float(train.accuracy(logits, labels)) == 0.75


def test_accuracy_does_not_broadcast():
    with pytest.raises(tracer.ShapeError, match=r"got \(4, 1\)"):
        train.accuracy(np.ones((4, 3)), np.ones((4, 1)))


MULTI_LABEL = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 0]])


@eager_and_compiled
@pytest.mark.parametrize(
    ("logits", "labels", "message"),
    [
        ((2.0 * MULTI_LABEL - 1) * [1, 2, 1], MULTI_LABEL, "does not sum to 1"),
        ([[1, 2], [3, 4]], [[2, 3], [4, 5]], "does not sum to 1"),
        ([1, 2, 3], [2, 3, 1], "a label above 1"),
        ([[1.0], [2.0]], [2, 3], "a label above 1"),
        ([2, 3], [1, 1], "one of them is above 1"),
    ],
)
def test_accuracy_refuses_what_is_not_logits_and_one_class(logits, labels, message, run):
    with pytest.raises(ValueError, match=message):
        run(train.accuracy)(np.array(logits), np.array(labels))
