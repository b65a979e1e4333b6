"""What `fit` computes, and what it does at the end of an epoch."""

import csv
import io
import sys

import numpy as np
import pytest

import tracer
from tests.checks import assert_close, assert_same
from tests.train.problems import BATCH, BATCHES, COUNT, HELD_OUT, X, Y, fit, linear, noisy
from tracer import nn, optim, random, train
from tracer.jit import program_cache
from tracer.train import epochs

WRONG = HELD_OUT[0], (HELD_OUT[1] + 1) % 3
"""The better a model fits, the worse it does on these."""


def test_it_is_the_loop_that_one_would_write_in_numpy():
    model = linear()
    parameters = [np.array(model.weight, float), np.array(model.bias, float)]
    velocity, losses, accuracies = [0, 0], [], []
    for _ in range(3):
        terms, hits = [], []
        for start in range(0, COUNT, BATCH):
            x, y = X[start : start + BATCH], Y[start : start + BATCH]
            p = np.exp(x @ parameters[0] + parameters[1])
            p /= p.sum(1, keepdims=True)
            terms += list(-np.log(p[range(len(y)), y]))
            hits += list(p.argmax(1) == y)
            slope = (p - np.eye(3)[y]) / len(y)
            velocity = [0.5 * velocity[0] + x.T @ slope, 0.5 * velocity[1] + slope.sum(0)]
            parameters = [value - 0.1 * v for value, v in zip(parameters, velocity, strict=True)]
        losses.append(np.mean(terms))
        accuracies.append(np.mean(hits))

    result = fit(model, shuffle=False)
    assert_close([result.model.weight, result.model.bias], [*map(np.float32, parameters)], 1e-5)
    expected = {"loss": losses, "accuracy": accuracies, "rate": [0.1] * 3}
    assert dict(result.history) == {name: pytest.approx(x, 1e-5) for name, x in expected.items()}
    assert (result.epochs, result.steps) == (3, 3 * BATCHES)


def test_each_epoch_takes_every_example_once_in_a_new_order():
    batches = []

    def note(x):
        tracer.debug.callback(lambda rows: batches.append(np.array(rows)), x["row"])
        return x["value"][0] + x["value"][1]

    x = {"row": np.arange(COUNT, dtype=np.uint8), "value": (X, X)}
    fit(nn.Sequential(note, linear()), x, epochs=2)
    assert [(len(x), x.dtype) for x in batches] == [(n, np.uint8) for n in [8, 8, 8, 8, 8, 4] * 2]
    first, second = np.concatenate(batches).reshape(2, COUNT).tolist()
    assert sorted(first) == sorted(second) == list(range(COUNT)) != first != second


def test_the_key_decides_the_bits_and_the_clock_does_not(monkeypatch):
    first = fit(noisy(), key=random.key(1))
    monkeypatch.setattr(epochs, "STRETCH_SECONDS", 0)
    assert_same(fit(noisy(), key=random.key(1)).model, first.model)
    assert fit(noisy(), key=random.key(2)).history != first.history


def test_training_drops_out_anew_and_moves_running_statistics():
    model = noisy()
    result = fit(model, rate=0.0, shuffle=False)
    assert len(set(result.history["loss"])) == 3
    assert_same(result.model[-1], model[-1])
    assert not np.allclose(result.model(X), model(X))


def test_no_argument_and_no_earlier_result_is_changed():
    model, x, seen = linear(), tracer.numpy.asarray(X), []
    fit(model, x, after_epoch=seen.append)
    assert_same((model, x), (linear(), X))
    assert [result.epochs for result in seen] == [1, 2, 3]
    assert_same(seen[0].model, fit(epochs=1).model)


def test_with_no_targets_the_inputs_are_rebuilt():
    model = nn.Dense(4, 4, key=random.key(0))
    result = train.fit(model, nn.mean_squared_error, optim.sgd(1.0), X, epochs=30, batch_size=99)
    assert_close(result.model.weight, np.eye(4, dtype=np.float32), 0.01)


def test_a_fraction_holds_out_the_last_examples():
    x, y = np.concatenate([X, HELD_OUT[0]]), np.concatenate([Y, HELD_OUT[1]])
    result = fit(x=x, y=y, validation=8 / len(x))
    assert result.history == fit(validation=HELD_OUT).history
    scores = train.evaluate(result.model, nn.cross_entropy, *HELD_OUT, metrics=[train.accuracy])
    assert scores == {name: result.history[f"validation_{name}"][-1] for name in scores}


def test_patience_stops_the_run_and_the_best_model_is_kept(tmp_path):
    seen, path = [], tmp_path / "best"
    result = fit(epochs=50, validation=WRONG, patience=2, save_best=path, after_epoch=seen.append)
    best = np.argmin(result.history["validation_loss"])
    assert result.best_epoch == best + 1 == result.epochs - 2
    assert_same(result.best_model, seen[best].model)
    assert_same(tracer.load(path, linear()), seen[best].model)


@pytest.mark.parametrize(
    ("validation", "adapt_rate", "factor"),
    [(HELD_OUT, True, 1.2), (WRONG, True, 0.5), (None, (1.1, 0.1), 1.1)],
)
def test_the_rate_follows_the_watched_loss(validation, adapt_rate, factor):
    rates = fit(epochs=4, validation=validation, adapt_rate=adapt_rate).history["rate"]
    assert rates == pytest.approx([0.1, 0.1, 0.1 * factor, 0.1 * factor**2])


def test_only_stop_stops():
    assert fit(after_epoch=lambda result: train.STOP if result.epochs == 2 else True).epochs == 2


def test_the_log_holds_the_history_under_names_that_stay_text(tmp_path):
    metrics = {'=1+1,"a"': train.accuracy}
    history = fit(metrics=metrics, validation=HELD_OUT, log=tmp_path / "log").history
    header, *rows = csv.reader((tmp_path / "log").read_text().splitlines())
    assert header[:3] == ["epoch", "loss", '\'=1+1,"a"']
    assert np.array(rows, float).T.tolist() == [[1, 2, 3], *history.values()]


def test_the_history_prints_and_plots_itself(tmp_path):
    history = fit(validation=HELD_OUT, adapt_rate=True).history
    assert repr(history).splitlines()[0].split() == ["epoch", *history]
    panels = history.plot(tmp_path / "history.png").axes
    assert [(axes.get_title(), len(axes.lines)) for axes in panels] == [
        ("loss", 2),
        ("accuracy", 2),
        ("rate", 1),
    ]
    assert list(panels[0].lines[1].get_ydata()) == history["validation_loss"]
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("is_terminal", "progress", "is_shown"),
    [(True, None, True), (False, None, False), (True, False, False), (False, True, True)],
)
def test_the_bar_shows_on_a_terminal(is_terminal, progress, is_shown, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    fit(validation=HELD_OUT, progress=progress)
    text = screen.getvalue()
    assert ("3/3 epochs 100%" in text and "validation loss" in text) if is_shown else not text


def test_what_is_alike_is_not_traced_again(monkeypatch):
    def use(rate):
        model = fit(noisy(), rate=rate, validation=HELD_OUT).model
        train.evaluate(model, nn.cross_entropy, *HELD_OUT, metrics=[train.accuracy])
        train.predict(model, HELD_OUT[0])
        return model[-1].weight

    first = use(0.1)
    monkeypatch.setattr(nn.Dense, "__call__", lambda *_: pytest.fail("traced again"))
    assert_same(use(0.1), first)
    assert_same(use(0.0), linear().weight)


def test_state_may_hold_any_dtype():
    class Counting(nn.Layer):
        def __init__(self):
            self.count, self.mask = nn.State(np.array(0)), nn.State(np.ones(3, bool))
            self.dense = linear()

        def __call__(self, x):
            if self.is_training:
                self.count.update(self.count.value + 1)
            return self.dense(x) * self.mask.value

    model = fit(Counting()).model
    assert model.count.value == 3 * BATCHES
    assert_close(model.dense, fit().model, 1e-6)


GAIN = 1.0


def test_a_rebound_global_is_seen(monkeypatch):
    def run():
        model = nn.Sequential(linear(), lambda x: GAIN * x)
        return fit(model, epochs=1, batch_size=COUNT, metrics=[]).history["loss"]

    before = run()
    monkeypatch.setitem(globals(), "GAIN", 0.0)
    assert before != run() == pytest.approx([np.log(3)])


@pytest.mark.gpu
def test_data_on_a_gpu_trains_there():
    result = fit(x=tracer.device_put(X, "gpu"), epochs=2, validation=HELD_OUT, adapt_rate=True)
    expected = fit(epochs=2, validation=HELD_OUT, adapt_rate=True)
    assert result.model.weight.device.platform == "gpu"
    assert_close((result.model, result.history.rows), (expected.model, expected.history.rows), 1e-5)


@pytest.mark.filterwarnings("error::tracer.RetracingWarning")
def test_models_of_many_shapes_are_no_cause_for_a_warning(monkeypatch):
    monkeypatch.setattr(program_cache, "RETRACES_BEFORE_WARNING", 1)
    for size in (17, 19):
        model = nn.Dense(size, size, key=random.key(0))
        x = tracer.device_put(np.ones((size, size), np.float32), "cpu")
        train.fit(model, nn.mean_squared_error, optim.sgd(0.1), x, validation=(x, None))
        train.predict(model, x, batch_size=4)
