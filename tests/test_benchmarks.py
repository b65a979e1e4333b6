"""The benchmark's bookkeeping. No peer is needed, and no time is judged."""

import os
from contextlib import closing

import numpy as np
import pytest

from benchmarks import report
from benchmarks.measure import Measurement, check_agreement, measure
from benchmarks.worker import Worker, WorkerError


def timed(*rounds, status=""):
    return Measurement(first_call=rounds[0], rounds=list(rounds), status=status)


def test_ratios_take_the_median_of_the_fastest_peer_that_is_right():
    group = {
        "a": {"tracer": timed(9, 1, 1), "jax": timed(8), "torch": timed(2)},
        "b": {"tracer": timed(1), "jax": timed(8), "torch": timed(2, status="wrong")},
        "c": {"tracer": timed(1, status="failed"), "jax": timed(8), "torch": timed(2)},
    }
    table = report.call_table(["tracer", "jax", "torch"])
    assert [table.ratio(row) for row in group.values()] == [2, 8, None]
    assert table.summary("all", group).split()[-2:] == ["2", "4.00"]
    assert table.row("c", group["c"]).split() == ["c", "failed", "8,000,000", "2,000,000", "-"]


def test_first_calls_are_compared_with_jax():
    row = {"tracer": timed(4, 1, 1), "jax": timed(8), "torch": timed(1)}
    assert report.first_call_table(list(row)).ratio(row) == 2


@pytest.mark.parametrize(
    ("values", "wrong"),
    [
        ({"tracer": 1.00001, "jax": 1}, []),
        ({"tracer": 1.01, "jax": 1}, ["tracer"]),
        ({"tracer": 1, "jax": 2, "torch": 1}, ["jax"]),
        ({"tracer": 1, "jax": np.nan}, ["jax"]),
    ],
)
def test_the_odd_result_out_is_wrong(values, wrong):
    results = {name: Measurement(values=[np.float32([value])]) for name, value in values.items()}
    check_agreement(results)
    assert [name for name, result in results.items() if result.status == "wrong"] == wrong


def test_a_worker_reports_an_error_and_waits_stopped():
    with closing(Worker("no such framework", "linreg")) as worker:
        with pytest.raises(WorkerError, match="no such framework"):
            worker.start()
        _, status = os.waitpid(worker.process.pid, os.WUNTRACED)
        assert os.WIFSTOPPED(status)


def test_one_framework_failing_does_not_end_the_run():
    results = measure("linreg", ["no such framework", "tracer"], Worker, rounds=2, seconds=0.001)
    assert results["no such framework"].status == "failed"

    ours = results["tracer"]
    assert (ours.status, ours.reason, len(ours.rounds)) == ("", "", 2)
    loss, _ = ours.values
    assert loss == pytest.approx(14.461249, rel=1e-5)  # The same loop in NumPy, at its third step.
