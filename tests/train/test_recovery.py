"""Checkpoints, Ctrl-C and divergence: a run is never lost."""

import pickle
import shutil
import signal
import tempfile

import numpy as np
import pytest

import tracer
from tests.checks import assert_same
from tests.train.problems import BATCH, BATCHES, HELD_OUT, X, Y, fit, linear, noisy
from tracer import nn, optim, train
from tracer.train import epochs


def fit_into(folder, **options):
    folder.mkdir(exist_ok=True)
    files = {name: folder / name for name in ("save_best", "log", "checkpoint")}
    settings = {"epochs": 30, "validation": HELD_OUT, "adapt_rate": (3, 0.5), "patience": 2}
    return fit(noisy(), **(files | settings | options))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def whole(tmp_path):
    """The files of an uninterrupted run. Its checkpoint holds every bit of its state."""
    assert 4 < fit_into(tmp_path / "whole").epochs < 30
    return contents(tmp_path / "whole")


@pytest.fixture
def interrupt_after(monkeypatch):
    """Press Ctrl-C once, in a stretch of one step, after that step has run."""
    advanced, pending = epochs.Trainer._advanced, []

    def interrupted(*args):
        result = advanced(*args)
        if result.steps in pending:
            pending.clear()
            signal.default_int_handler(signal.SIGINT, None)
        return result

    monkeypatch.setattr(epochs, "STRETCH_SECONDS", 0)
    monkeypatch.setattr(epochs.Trainer, "_advanced", interrupted)
    return pending.append


def test_a_run_resumes_from_any_epoch(whole, tmp_path):
    folder = tmp_path / "parts"
    for count in range(1, 30):
        if fit_into(folder, epochs=count, resume=True).epochs < count:
            break
    assert contents(folder) == whole


def test_files_that_ran_ahead_of_the_checkpoint_are_set_right(whole, tmp_path):
    folder = tmp_path / "parts"
    fit_into(folder, epochs=2)
    shutil.copy(tmp_path / "whole" / "log", folder)
    (folder / "save_best").unlink()
    fit_into(folder, resume=True)
    assert contents(folder) == whole


@pytest.mark.parametrize("step", [2, BATCHES + 1, 3 * BATCHES])
def test_an_interrupted_run_resumes_bit_for_bit(step, whole, interrupt_after, tmp_path):
    interrupt_after(step)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit_into(tmp_path / "parts")
    assert caught.type is KeyboardInterrupt
    assert caught.value.result.steps == step - 1
    fit_into(tmp_path / "parts", resume=True)
    assert contents(tmp_path / "parts") == whole


def test_ctrl_c_with_no_checkpoint_makes_one(interrupt_after, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    interrupt_after(BATCHES + 1)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit()
    (path,) = tmp_path.iterdir()
    assert f"checkpoint='{path}', resume=True" in caught.value.__notes__[-1]
    assert_same(caught.value.result.model, fit(epochs=1).model)
    assert_same(fit(checkpoint=path, resume=True).model, fit().model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 4}, "`batch_size` was 8, and is now 4"),
        ({"x": X[:40], "y": Y[:40]}, "number of examples was 44, and is now 40"),
        ({"metrics": []}, "columns was"),
        ({"x": np.where(X[17, 2] == X, 0, X)}, "training data was `x` as float32"),
        ({"x": X[::-1], "y": Y[::-1]}, "training data was"),
        ({"y": (Y + 1) % 3}, "training data was"),
        ({"model": nn.Dense(4, 5, key=tracer.random.key(0))}, r"`model.weight` is f32\[4,3\]"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(change, message, tmp_path):
    fit(checkpoint=tmp_path / "run")
    with pytest.raises(tracer.CheckpointError, match=message):
        fit(checkpoint=tmp_path / "run", resume=True, **change)


def test_other_validation_data_settings_or_loss_are_refused(tmp_path):
    def run(activation=nn.relu, loss=nn.mean_squared_error, validation=X[:4], **options):
        options |= {"validation": (validation, None), "checkpoint": tmp_path / "run"}
        model = nn.Sequential(nn.Dense(4, 4, key=tracer.random.key(0)), activation)
        return train.fit(model, loss, optim.sgd(0.1), X[:4], resume=True, **options)

    saved = run()
    for change, message in [
        ({"validation": X[4:8]}, "validation data was"),
        ({"activation": nn.elu}, "`model.layers.1.function` is relu in the file, and elu"),
        ({"loss": nn.huber_loss}, "loss was mean_squared_error, and is now huber_loss"),
    ]:
        with pytest.raises(tracer.CheckpointError, match=message):
            run(**change)
    assert_same(run(validation=X[4:8], epochs=0).model, saved.model)


def test_a_run_resumes_at_the_rate_given_times_its_saved_factor(tmp_path):
    options = {"checkpoint": tmp_path / "run", "resume": True, "adapt_rate": (2, 2)}
    fit(epochs=2, **options)
    assert fit(x=np.asfortranarray(X), rate=0.001, **options).history["rate"] == [0.1, 0.1, 0.002]


def test_the_data_is_read_for_its_checksum_once_and_only_for_a_checkpoint(tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr("tracer.train.data._checksum", lambda x: read.append(x.shape) or 0)
    fit()
    fit(checkpoint=tmp_path / "run")
    assert read == [X.shape, Y.shape]


@pytest.mark.parametrize("kind", [OSError, KeyboardInterrupt])
def test_a_failure_to_save_does_not_lose_the_model(kind, tmp_path, monkeypatch):
    def save(*_):
        raise kind

    monkeypatch.setattr("tracer.train.results.save", save)
    with pytest.raises(kind) as caught:
        fit(checkpoint=tmp_path / "run")
    assert_same(caught.value.result.model, fit(epochs=1).model)


def test_no_epochs_give_the_saved_run(tmp_path):
    saved = fit(checkpoint=tmp_path / "run")
    assert_same(fit(epochs=0, checkpoint=tmp_path / "run", resume=True).model, saved.model)


def test_a_saved_model_is_no_checkpoint(tmp_path):
    tracer.save(tmp_path / "model", linear())
    with pytest.raises(tracer.CheckpointError, match="not a checkpoint"):
        fit(checkpoint=tmp_path / "model", resume=True)


def test_a_nan_loss_names_its_step_and_keeps_the_model_before_it(monkeypatch):
    monkeypatch.setattr(epochs, "STRETCH_SECONDS", 1e6)
    x = X.copy()
    x[3 * BATCH + 1, 2] = np.nan
    with pytest.raises(train.DivergenceError, match=r"(?s)nan at step 4,.*`x\[25\]`") as caught:
        fit(x=x, shuffle=False)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.step, error.result.steps) == (4, 3)
    assert_same(error.model, fit(x=X[:24], y=Y[:24], epochs=1, shuffle=False).model)


def test_an_infinite_parameter_is_caught_while_the_loss_is_finite():
    optimizer = optim.sgd(lambda count: np.where(count < 2, 0.1, np.inf))
    with pytest.raises(train.DivergenceError, match=r"`model.weight` .* step 3,") as caught:
        train.fit(linear(), nn.cross_entropy, optimizer, X, Y, epochs=5, batch_size=len(X))
    assert len(caught.value.history["loss"]) == 2
    assert np.isfinite(caught.value.model.weight).all()


def test_a_nan_in_validation_is_named():
    x = HELD_OUT[0].copy()
    x[5] = np.nan
    with pytest.raises(train.DivergenceError, match=r"(?s)validation loss.*`validation x\[5\]`"):
        fit(validation=(x, HELD_OUT[1]))
