"""What each rank checks of `fit`, against runs of one process that the test has saved."""

import os
import signal
from pathlib import Path
from unittest import mock

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import tracer
from tests.distributed.expecting import raises
from tracer import distributed, nn, optim, random, train, tree

# Neither two ranks nor three divide a batch, and the last batch leaves some with nothing.
COUNT, BATCH = 22, 7
_rng = np.random.default_rng(0)
X = _rng.normal(size=(COUNT + 10, 2, 4))
Y = np.argmax(X[:, 0, :3], axis=1)


class Counting(nn.Layer):
    """Its states are a user's own: a mean over the batch, and a count of steps."""

    def __init__(self):
        self.mean, self.steps = nn.State(np.zeros(())), nn.State(np.zeros((), np.int32))

    def __call__(self, x):
        if self.is_training:
            self.mean.update(x.mean())
            self.steps.update(self.steps.value + 1)
        return x


def network(seed):
    return nn.Sequential(
        nn.Dense(4, 8, key=random.key(seed), dtype=float),
        nn.BatchNorm(8, dtype=float),
        nn.Dropout(0.5),
        Counting(),
        nn.Dropout(1 / 3),  # With three ranks, its share of the mask is made element by element.
        nn.Flatten(),
        nn.Dense(16, 3, key=random.key(seed + 1), dtype=float),
    )


def fit(x=X, y=Y, model=None, optimizer=None, **options):
    """Only rank 0's weights and key count."""
    rank = distributed.rank()
    options = {"epochs": 4, "batch_size": BATCH, "metrics": [train.accuracy]} | options
    options |= {"validation": 10 / 32, "adapt_rate": True, "key": random.key(rank)}
    optimizer = optimizer or optim.sgd(0.1, momentum=0.5)
    return train.fit(model or network(rank), nn.cross_entropy, optimizer, x, y, **options)


def summary(result):
    arrays = result.model, result.optimizer_state, result.best_model
    return [*tree.leaves(arrays), np.array(result.history.rows), result.best_epoch, result.steps]


def folder():
    return Path(os.environ["FOLDER"])


def assert_as_one_process(result):
    found = summary(result)
    for x, y in zip(found, tracer.load(folder() / "expected", found), strict=True):
        assert_allclose(x, y, 1e-9, 1e-12)
        assert_array_equal(x, distributed.broadcast(x))


def check_the_run_is_that_of_one_process():
    name = f"log{distributed.rank()}.csv"
    result = fit(log=folder() / name, save_best=folder() / "best")
    assert_as_one_process(result)
    assert [path.name for path in folder().glob("log*")] == ["log0.csv"]
    assert len((folder() / "log0.csv").read_text().splitlines()) == 5
    best = tracer.load(folder() / "best", result.model)
    tree.map(assert_array_equal, best, result.best_model)


def check_one_rank_stops_all_and_only_the_first_reads_the_checkpoint():
    is_first = distributed.rank() == 0
    path = folder() / "run" if is_first else folder() / "missing" / "run"

    def after_epoch(result):
        return train.STOP if result.epochs == 2 and distributed.rank() == 1 else None

    assert fit(checkpoint=path, after_epoch=after_epoch).epochs == 2
    assert_as_one_process(fit(checkpoint=path, resume=True))


def check_ctrl_c_on_one_rank_saves_the_run():
    def after_epoch(result):
        if distributed.rank() == 1:
            signal.raise_signal(signal.SIGINT)

    path = folder() / "interrupted"
    with raises(KeyboardInterrupt) as caught:
        fit(checkpoint=path, after_epoch=after_epoch)
    assert "The run is saved" in caught[0].__notes__[0]
    assert len(set(distributed.all_gather(caught[0].result.steps).tolist())) == 1
    assert_as_one_process(fit(checkpoint=path, resume=True))


def check_divergence_is_found_by_all():
    x = X.copy()
    x[13] = np.nan
    with raises(train.DivergenceError, r"at step 2, .*\n`x\[13\]` is not finite"):
        fit(x, shuffle=False)


def check_ranks_must_be_given_one_problem():
    rank = distributed.rank()
    with raises(ValueError, "the `epochs` is 1 on rank 0 and 2 on rank 1"):
        fit(epochs=1 + rank)
    with raises(ValueError, "`x` on rank 1 differs from rank 0's"):
        fit(np.roll(X, rank, 0))
    with raises(ValueError, "`layers.1.eps` is 1 on rank 0 and 2 on rank 1"):
        fit(model=network(0).replace_at("layers.1.eps", 1.0 + rank))


def check_ranks_must_be_given_one_optimiser():
    odd = distributed.rank() == distributed.size() - 1
    table = tracer.numpy.full(99, 0.1 + odd) * np.arange(99)
    for optimizer in [
        optim.sgd(0.1 + odd),
        optim.sgd(0.1, 0.5, nesterov=odd),
        optim.adam(0.1, b2=0.999 + 1e-6 * odd),
        optim.sgd(optim.linear_schedule(0.1, 0, 9 + odd)),
        optim.sgd(lambda count: table[count]),
        optim.adam(0.1) if odd else optim.sgd(0.1),
    ]:
        with raises(ValueError, f"same optimiser, but rank {distributed.size() - 1}'s"):
            fit(optimizer=optimizer)


def check_what_one_rank_finds_is_raised_by_all():
    path = folder() / "refused"
    fit(checkpoint=path, epochs=1)
    with raises(tracer.CheckpointError, "training data was"):
        fit(-X, checkpoint=path, resume=True)
    with raises(FileNotFoundError, "does not exist"):
        fit(log=folder() / "missing" / "log")
    with raises(ValueError, "needs labels from 0 to 2"):
        fit(y=Y + (distributed.rank() == 1))
    full_disk = mock.patch("tracer.train.results.save", side_effect=OSError("No space left"))
    with raises(OSError, "No space left"), full_disk:
        fit(checkpoint=path)


class Shifts(nn.Layer):
    def __init__(self, names):
        self.shifts = {name: np.zeros(3) for name in names}

    def __call__(self, x):
        return x[:, 0, :3] + sum(self.shifts.values())


def check_all_take_the_order_of_children_from_the_checkpoint():
    options = {"checkpoint": folder() / "ordered", "resume": True, "batch_size": COUNT}
    fit(model=Shifts("ba"), epochs=1, **options)
    assert list(fit(model=Shifts("ab"), epochs=2, **options).model.shifts) == ["b", "a"]
