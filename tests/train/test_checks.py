"""Bad input is named before anything is run or written."""

import dataclasses
import re

import numpy as np
import pytest

import tracer
from tests.train.problems import COUNT, X, Y, linear, noisy
from tracer import DTypeError, ShapeError, lax, nn, optim, random, train
from tracer.train import epochs


def with_label(row, label):
    labels = Y.astype(int)
    labels[row] = label
    return labels


def squared(outputs, targets):
    return np.mean((outputs - targets) ** 2)


@tracer.tree.register_dataclass
@dataclasses.dataclass
class Summed:
    layers: list

    def __call__(self, x):
        return sum(layer(x) for layer in self.layers)


COLUMN = {"model": nn.Dense(4, 1, key=random.key(0)), "y": X[:, 0]}
MULTI_LABEL = {"loss": nn.binary_cross_entropy, "y": X[:, :3] > 0}
BINARY = {"loss": nn.binary_cross_entropy, "y": np.full((COUNT, 3), -1.0)}
MISTAKES = [
    ({"y": Y[:-1]}, ShapeError, "`x` has 44 examples, but `y` has 43"),
    ({"x": {"a": X, "b": X[1:]}}, ShapeError, "`x['b']` has 43"),
    ({"validation": (X, Y[1:])}, ShapeError, "`validation y` has 43"),
    ({"y": with_label(7, 3)}, ValueError, "from 0 to 2, but `y[7]` is 3"),
    ({"y": with_label(43, -1), "validation": 0.1}, ValueError, "`y[43]` is -1"),
    ({"validation": (X, with_label(2, 9))}, ValueError, "`validation y[2]` is 9"),
    (BINARY, ValueError, "from 0 to 1, but `y[0, 0]` is -1.0"),
    (COLUMN | {"loss": squared}, ShapeError, "`loss` broadcasts f32[32,1] against f32[32]"),
    (COLUMN | {"loss": lambda a, _: a.sum(), "metrics": [squared]}, ShapeError, "`squared` broad"),
    (MULTI_LABEL | {"metrics": [train.accuracy]}, ValueError, "does not sum to 1"),
    ({"model": Summed([linear()] * 2)}, ValueError, "is also `model.layers[1].weight`"),
    ({"x": X[:, :3]}, ShapeError, "`x` is float32[44, 3]"),
    ({"validation": (X[:, :3], Y)}, ShapeError, "`validation x` is float32[44, 3]"),
    ({"y": Y[:, None]}, ShapeError, "`y` is uint8[44, 1]"),
    ({"y": None}, ShapeError, "With no `y`, the inputs are the targets"),
    ({"model": noisy(), "batch_size": COUNT - 1}, ShapeError, "last batch, which has 1 of"),
    ({"model": noisy(), "batch_size": 1}, ShapeError, "BatchNorm needs two values"),
    ({"model": nn.Sequential(nn.relu)}, ValueError, "an array to train"),
    ({"x": np.ma.masked_less(X, 0)}, DTypeError, "mask would be lost"),
    ({"x": [[1.0, 2.0], [3.0]]}, ValueError, "`x` must make one array"),
    ({"x": X[:0], "y": Y[:0]}, ValueError, "at least one example"),
    ({"x": [], "y": []}, ValueError, "at least one example"),
    ({"x": None}, ValueError, "at least one array"),
    ({"x": 1.0}, ShapeError, "got a scalar"),
    ({"y": ["cat"] * COUNT}, DTypeError, "`y` must be an array of numbers"),
    ({"validation": 0.001}, ValueError, "leaves examples on both sides"),
    ({"validation": 10}, ValueError, "leaves examples on both sides"),
    ({"validation": X}, TypeError, "a fraction or `(x, y)`"),
    ({"epochs": 1.5}, TypeError, "`epochs` must be an integer"),
    ({"batch_size": 0}, ValueError, "`batch_size` must be at least 1"),
    ({"patience": 0}, ValueError, "`patience` must be at least 1"),
    ({"adapt_rate": (0.5, 1.2)}, ValueError, "the larger first"),
    ({"adapt_rate": True, "optimizer": optim.clip(1)}, ValueError, "one learning rate"),
    ({"optimizer": optim.adam}, TypeError, "must have `init` and `update`"),
    ({"model": np.tanh}, TypeError, "pytree of arrays"),
    ({"loss": "mse"}, TypeError, "`loss` must be called as"),
    ({"loss": lambda logits, _: logits[:, 0]}, ShapeError, "must give one number"),
    ({"metrics": train.accuracy}, TypeError, "a list or dict"),
    ({"metrics": [train.accuracy] * 2}, ValueError, "'accuracy' is taken"),
    ({"key": random.split(random.key(0))}, ShapeError, "fit needs"),
    ({"resume": True}, ValueError, "`checkpoint=path`"),
    ({"save_best": "nowhere/best"}, FileNotFoundError, "does not exist"),
    ({"checkpoint": "."}, IsADirectoryError, "is a folder"),
    ({"checkpoint": "log"}, ValueError, "a file each"),
]


@pytest.mark.parametrize(("change", "kind", "words"), MISTAKES, ids=[row[2] for row in MISTAKES])
def test_a_mistake_is_named(change, kind, words, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(epochs.Trainer, "rest_of_epoch")
    arguments = {"model": linear(), "loss": nn.cross_entropy, "optimizer": optim.sgd(0.1)}
    with pytest.raises(kind, match=re.escape(words)):
        train.fit(**(arguments | {"x": X, "y": Y, "log": "log"} | change))
    assert not list(tmp_path.iterdir())


def test_a_loss_may_allow_for_labels_out_of_range():
    def share_ignored(logits, labels):
        return np.mean(labels < 0)

    arguments = linear(), share_ignored, X, with_label(0, -1)
    with pytest.raises(ValueError, match="check_labels=False"):
        train.evaluate(*arguments)
    assert train.evaluate(*arguments, check_labels=False) == {"loss": pytest.approx(1 / COUNT)}


def evaluate(loss, outputs, targets):
    """The model gives its inputs, so these are the shapes that the loss gets."""
    return train.evaluate(nn.Sequential(), loss, np.ones(outputs), np.ones(targets))["loss"]


@pytest.mark.parametrize(
    ("loss", "outputs", "targets"),
    [
        (squared, (4, 1), (4,)),
        (squared, (4,), (4, 1)),
        (squared, (4, 1, 3), (4, 3)),
        (squared, (4, 4, 1), (4, 4)),
        (squared, (4, 4), (4,)),
        (tracer.jit(squared), (4, 1), (4,)),
        (tracer.checkpoint(squared), (4, 1), (4,)),
        (lambda a, b: lax.cond(a.sum() > 0, squared, squared, a, b), (4, 1), (4,)),
        (lambda a, b: squared(a[:, :1], b), (4, 2), (4,)),
        (lambda a, b: squared(a[:, 0], b), (4, 1), (4, 1)),
        (lambda a, b: np.where(b > 0, a, -a).mean(), (4, 1), (4,)),
        (lambda a, b: ((a - b[:, None]) * (b > 0)).mean(), (4, 1), (4,)),
    ],
)
def test_a_loss_that_crosses_examples_by_broadcasting_is_refused(loss, outputs, targets):
    with pytest.raises(ShapeError, match="pairs each example with every other"):
        evaluate(loss, outputs, targets)


@pytest.mark.parametrize(
    ("loss", "outputs", "targets"),
    [
        (lambda a, b: squared(a, b[:, None]), (4, 1), (4,)),
        (lambda a, b: squared(a, b[None]), (4, 1), (4,)),
        (lambda a, b: squared(a[:, None], b), (4, 3), (4, 3)),
        (lambda a, b: squared(a, b.mean(0)), (4, 4), (4, 4)),
        (lambda a, b: squared(a - a[:, 0], b[:, None] - b), (4, 1), (4,)),
        (lambda a, b: ((b[:, :1] > b[:, 0]) * a[:, 0]).mean(), (4, 1), (4, 2)),
    ],
)
def test_a_loss_may_broadcast_on_purpose(loss, outputs, targets):
    assert evaluate(loss, outputs, targets) == 0
