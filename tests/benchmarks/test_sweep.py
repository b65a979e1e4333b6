"""The sweep's table covers the vocabulary, and its report is in order. No time is judged."""

import pytest

from benchmarks.measure import Measurement, check_agreement
from benchmarks.sweep import __main__ as command
from benchmarks.sweep.inputs import LARGE, SMALL
from benchmarks.sweep.table import ENTRIES, UNTIMED
from benchmarks.sweep.trial import FunctionTrial, find
from benchmarks.trial import Case
from tests.operations import public_functions


def test_every_public_function_has_an_entry():
    names = [entry.function for entry in ENTRIES.values()] + UNTIMED
    names += [name.rpartition(".")[0] for name in names if name.startswith("scipy.stats.")]
    covered = {find("tracer", name) for name in names}
    assert [name for name, value in public_functions().items() if value not in covered] == []


def test_an_alias_has_no_entry_of_its_own():
    first = {}
    names = dict.fromkeys(entry.function for entry in ENTRIES.values())
    assert [x for x in names if first.setdefault(find("tracer", x), x) != x] == []


def test_every_entry_runs_and_agrees_with_numpy():
    trials, wrong = {name: FunctionTrial(name) for name in ("eager", "numpy")}, []
    for name in ENTRIES:
        row = {}
        for framework, trial in trials.items():
            try:
                row[framework] = Measurement(values=trial.start(Case(name, SMALL, "float32"))[1])
            except NotImplementedError:
                assert framework == "numpy"
        check_agreement(row)
        wrong += [name for result in row.values() if result.status]
    assert wrong == []


def timings(ratio, status=""):
    def timed(microseconds, status=""):
        return Measurement(rounds=[microseconds * 1e-6, 1], status=status)

    large = {"tracer": timed(2 * ratio, status), "numpy": timed(4), "jax": timed(2)}
    return {LARGE: large, SMALL: large | {"eager": timed(4 + 1 / ratio)}}


def test_the_worst_comes_first():
    results = {"good": timings(0.5), "bad": timings(2), "broken": timings(1, "wrong")}
    lines = [line.split() for line in command.table(results, command.PEERS, "large")[2:]]
    assert [line[0] for line in lines] == ["broken", "bad", "good"]
    assert lines[1][1:] == 2 * ["4.00", "4.00", "2.00", "2.00"] + ["0.50"]
    assert command.table(results, command.PEERS, "eager")[3].startswith("good")


def test_the_command_times_what_is_named(capsys):
    assert command.main(["tan?", "--peers", "numpy", "--rounds", "1"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]] == ["tanh"]
    with pytest.raises(SystemExit):
        command.main(["no_such_function"])
