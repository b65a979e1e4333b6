"""Files of format version 1 open whole, and give what the release that wrote them gave.

Commit 87c6731 wrote everything in data/version-1, which must never be written again. Each run was
saved after two epochs, and `results` holds what that release made of each file.
"""

import copy
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close
from tracer import nn, optim, random, train, tree

FOLDER = Path(__file__).parent / "data" / "version-1"
X = np.sin(np.arange(24.0)).reshape(12, 2)
Y = X[:, ::-1] * 0.5


def dense():
    return nn.Dense(2, 2, key=random.key(0), dtype=float)


def attention():
    return nn.MultiHeadAttention(4, 2, key=random.key(0), causal=True, dtype=float)


def twice():
    """The release was given one layer in both places, and trained it as two."""
    layer = dense()
    return nn.Sequential(layer, np.tanh, copy.deepcopy(layer))


class Blocks(nn.Layer):
    """The release ran these in the order of their names, with `block10` before `block2`."""

    def __init__(self):
        self.blocks = {f"block{n}": np.array(n / 10 - 0.5) for n in range(11)}

    def __call__(self, x):
        for shift in self.blocks.values():
            x = np.sin(x + shift)
        return x


RUNS = {
    "scaled": (dense, optim.sgd(0.1, 0.5, decay=0.1)),
    "schedule": (dense, optim.adam(optim.linear_schedule(0.1, 0.01, 10))),
    "blocks": (Blocks, optim.sgd(0.05)),
    "twice": (twice, optim.sgd(0.1)),
}


def run(name, path, epochs):
    build, optimiser = RUNS[name]
    options = {"batch_size": 6, "adapt_rate": True, "checkpoint": path, "resume": True}
    result = train.fit(build(), nn.mean_squared_error, optimiser, X, Y, epochs=epochs, **options)
    return [*tree.leaves(result.model), np.array(result.history.rows)]


def descend(optimiser, state):
    moves = []
    for _ in range(2):
        move, state = optimiser.update(X[0], state)
        moves += [move, optim.get_rate(state)]
        state = optim.scale_rate(state, 0.5)
    return moves, state


def assert_as_released(name, found):
    results = tracer.load(FOLDER / "results")
    assert_close(found, [results[f"{name}.{n}"] for n in range(len(found))], 1e-13)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes(name, tmp_path):
    path = shutil.copy(FOLDER / name, tmp_path)
    run(name, path, epochs=3)  # This writes the file again, in the present format.
    assert_as_released(name, run(name, path, epochs=4))


def test_a_state_keeps_its_scaled_rate():
    """It was saved after two steps of this optimiser, each of which halved the rate."""
    optimiser = optim.adam(0.1)
    state = tracer.load(FOLDER / "state", tracer.eval_shape(optimiser.init, X[0]))
    assert optim.get_rate(state) == 0.025
    moves, state = descend(optimiser, state)
    assert_as_released("state", moves)
    assert optim.get_rate(optim.adam(1.0).update(X[0], state)[1]) == 0.5**4


@pytest.mark.parametrize(("name", "build"), [("attention", attention), ("model", Blocks)])
def test_a_model_gives_its_outputs(name, build):
    assert_as_released(name, [tracer.load(FOLDER / name, build())(X.reshape(2, 3, 4))])


def test_a_pickled_model_keeps_its_activations():
    """A pickle names each function by its module. This one holds every activation of `nn`."""
    model, activations, array = pickle.loads((FOLDER / "pickle").read_bytes())
    assert_close(model(X), nn.softmax(nn.tanh(dense()(X))), 1e-15)
    assert activations == {name: getattr(nn, name) for name in activations}
    assert isinstance(array, tracer.Array) and tnp.array_equal(array, [0, 1, 2])
