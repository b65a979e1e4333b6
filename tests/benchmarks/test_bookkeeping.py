"""The benchmark's bookkeeping. No peer is needed, and no time is judged."""

import os
import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from benchmarks import card, floors, footprint, frameworks, growth, probes, products, scientific
from benchmarks.__main__ import main
from benchmarks.contest import Contest, Method
from benchmarks.devices import command, kernels, schedule, sweep
from benchmarks.devices.results import CPU, GPU, Results
from benchmarks.machine import Machine
from benchmarks.measure import BASELINE, Measurement, check_agreement, take_turns
from benchmarks.programs import Training, Work
from benchmarks.record import Record
from benchmarks.trial import Case
from benchmarks.worker import TooSlowError, Worker, WorkerError
from benchmarks.workloads import EVERYTHING, FRESH, WORKLOADS
from tracer import lax


def timed(*rounds, status=""):
    return Measurement(first_call=rounds[0], rounds=list(rounds), status=status)


MACHINE = Machine("a machine", 2, 100, 50, [100, 1000], reading=[40, 10], updating=[40, 15])


def cells(text):
    rows = [line.replace("*", "").split("|")[1:-1] for line in text if line.startswith("|")]
    return [[cell.strip() for cell in row] for row in rows]


def test_ratios_take_the_median_of_the_fastest_peer_that_is_right():
    ours = {"tracer": timed(1), BASELINE: timed(4)}
    groups = {
        "one": {
            "a": ours | {"tracer": timed(9, 1, 1), "jax": timed(8), "torch": timed(2)},
            "b": ours | {"jax": timed(8), "torch": timed(2, status="wrong")},
        },
        "two": {
            "c": ours | {"tracer": timed(1, status="failed"), "jax": timed(8), "torch": timed(2)},
            "d": ours | {"jax": timed(0.5), "torch": timed(2)},
        },
    }
    record = Record(MACHINE, ["tracer", BASELINE, "jax", "torch"], groups)
    _, *lines = cells(record.call_table().lines(groups, record.rows.get))
    assert [line[-2] for line in lines] == ["2.00", "8.00", "4.00", "-", "0.50", "0.50", "2.00"]
    assert [line[-1] for line in lines[:3]] == ["0.50", "2.00", "1.00"]
    assert [line[-3] for line in lines[:3]] == ["4.00"] * 3
    assert lines[3][3:-3] == ["failed", "4,000,000", "8,000,000", "2,000,000"]
    assert next(record.closing()) == "Behind a peer: d (0.50)."


def test_first_calls_are_compared_with_jax():
    row = {"tracer": timed(4, 1, 1), "jax": timed(8), "torch": timed(1)}
    row["tracer"].warm_call, row["tracer"].loading, row["jax"].loading = 1, 3, 4
    row["jax"].warm_call = 6
    line = Record(MACHINE, [*row]).first_call_table().row("a", row)
    assert cells([line]) == [["a", "4,000", "8,000", "2.00", "1,000", "6,000", "6.00", "2.50"]]


def test_saved_runs_are_shown_together_and_drawn(tmp_path, monkeypatch, capsys):
    files = tmp_path / "first.json", tmp_path / "second.json"
    for file, names, seconds in zip(files, ["ab", "b"], [4, 1], strict=True):
        row = {"tracer": timed(seconds), "jax": timed(8)}
        row["tracer"].work = Work(200, 0, 0, 0, 0)
        Record(MACHINE, [*row], {"group": dict.fromkeys(names, row)}).save(file)
    arguments = "--show", *files, "--chart", tmp_path / "speed.png"
    monkeypatch.setattr(sys, "argv", ["benchmarks", *map(str, arguments)])
    assert main() == 0

    printed = capsys.readouterr().out.splitlines()
    assert cells(printed)[2] == ["a", "", "2,000,000", "4,000,000", "8,000,000", "2.00"]
    assert cells(printed)[4][-1] == "4.00" and "Quicker than its floor: b (0.50)." in printed
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("work", "seconds"),
    [
        (Work(100, 100, 40, 0, 40), 3),
        (Work(0, 0, 400, 400, 999), 20),
        (Work(0, 0, 1000, 0, 1000), 100),
        (Work(0, 0, 1500, 1500, 1500), 200),
    ],
)
def test_a_floor_is_the_longer_of_arithmetic_and_traffic(work, seconds):
    assert MACHINE.floor(work) == seconds


def looped(x):
    return lax.scan(lambda total, row: (total + row, None), x[0], x)[0]


def shifted(x):
    return lax.fori_loop(0, 3, lambda i, x: x.at[i].set(x[i + 1]), x)


@pytest.mark.parametrize(
    ("function", "donated", "expected"),
    [
        (lambda x: x[:4] @ x[4:].T, 0, (2 * 4 * 8 * 96 - 4 * 96, 800, 4 * 96)),
        (lambda x: x.T @ x, 0, (8 * 100 * 8 - 32, 800, 64)),
        (lambda x: tnp.exp(x).sum(), 0, (8000 + 799, 800, 1)),
        (lambda x: x.T, 0, (0, 800, 800)),
        (lambda x: x[np.array([3, 50])], 0, (0, 16, 16)),
        (lambda x: x.at[np.array([3, 50])].add(1), 0, (16, 784, 800)),
        (lambda x: x.at[np.array([3, 50])].add(1), 1, (16, 0, 16)),
        (lambda x: lax.cond(x[0, 0] > 0, tnp.exp, lambda y: y * 3, x), 0, (800, 0, 800)),
        (looped, 0, (800, 800, 8)),
        (shifted, 1, (0, 24, 24)),
    ],
)
def test_work_is_counted_from_the_graph(function, donated, expected):
    work = floors.count(tracer.make_ir(function)(np.ones((100, 8), np.float32)), donated)
    assert (work.float32, work.read / 4, work.written / 4) == expected


def test_the_probes_run(monkeypatch):
    monkeypatch.setattr(probes, "WORKING_SETS", [2**15, 2**17])
    monkeypatch.setattr(probes, "TRIAL_SECONDS", 1e-5)
    machine = probes.measure_machine(threads=3, sweeps=1)
    assert machine.floor(Work(1, 1, 0, 0, 0)) > 0 and machine.floor(Work(0, 0, 1, 1, 2**20)) > 0


def test_the_data_grows_about_tenfold():
    cases = Case("elementwise", 64), Case("matmul", 64), Case("nbody_grad", 64)
    assert [growth.enlarged(case).size for case in cases] == [640, 192, 640]


def test_a_product_has_its_operands_as_they_are_named():
    case = Case("3x5x7,TN,float64", 210)
    (ours,), (theirs,) = (products.ProductTrial(x).start(case)[1] for x in ("tracer", "numpy"))
    assert (ours.shape, ours.dtype) == ((3, 7), np.float64) and ours == pytest.approx(theirs)


@pytest.mark.parametrize("name", ["rfft2,6x10,f8", "stencil_cg", "sparse_product"])
def test_a_scientific_program_agrees_with_scipy(name):
    trials = map(scientific.ScientificTrial, ("tracer", "scipy"))
    (ours,), (theirs,) = (trial.start(Case(name, 0))[1] for trial in trials)
    np.testing.assert_allclose(ours, theirs, atol=1e-9 * abs(theirs).max())


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_footprint_holds_the_result():
    case, result = Case("elementwise", 2**22), Measurement()
    with closing(Worker("tracer")) as worker:
        footprint.weigh(worker, case, result)
    assert 16 < footprint.growth(result) < footprint.peak(result) - 64


def test_a_baseline_brings_its_own_back_ends(tmp_path):
    for package, source in ("tracer", "import tracer.backends"), ("backends", "1 / 0"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text(source)
    worker = Worker("tracer", checkout=tmp_path)
    with closing(worker), pytest.raises(WorkerError, match="ZeroDivisionError"):
        worker.load()


@pytest.mark.parametrize(
    ("values", "wrong"),
    [
        ({"tracer": 1.00001, "jax": 1}, []),
        ({"tracer": 1.01, "jax": 1}, ["tracer"]),
        ({"tracer": 1, "jax": 2, "torch": 1}, ["jax"]),
        ({"tracer": 1, "jax": np.nan}, ["jax"]),
        ({"tracer": 2, BASELINE: 2, "jax": 1}, ["tracer", BASELINE]),
    ],
)
def test_the_odd_result_out_is_wrong(values, wrong):
    results = {name: Measurement(values=[np.float32([value])]) for name, value in values.items()}
    check_agreement(results)
    assert [name for name, result in results.items() if result.status == "wrong"] == wrong


def test_a_worker_reports_an_error_and_waits_stopped():
    with closing(Worker("no such framework")) as worker:
        with pytest.raises(WorkerError, match="no such framework"):
            worker.start(Case("linreg", 10))
        _, status = os.waitpid(worker.process.pid, os.WUNTRACED)
        assert os.WIFSTOPPED(status)


def test_one_framework_failing_does_not_end_the_run():
    with closing(Contest(["no such framework", "tracer"], Method(2, 0.001))) as contest:
        results = contest.measure("linreg")
    assert results["no such framework"].status == "failed"

    ours = results["tracer"]
    assert (ours.status, ours.reason, len(ours.rounds)) == ("", "", 2) and ours.warm_call > 0
    assert (ours.about, ours.work.read, ours.work.written) == ("step, points 10", 88, 12)
    loss, _ = ours.values
    assert loss == pytest.approx(14.461249, rel=1e-5)  # The same loop in NumPy, at its third step.


def test_a_worker_that_is_too_slow_is_ended():
    with closing(Worker("tracer", limit=0)) as worker:
        with pytest.raises(TooSlowError):
            worker.start(Case("linreg", 10))
        assert worker.process.returncode is not None


def test_tf32_has_a_wider_tolerance():
    for precision, status in ("float32", "wrong"), ("tensorfloat32", ""):
        row = {CPU: Measurement(values=[np.float32([1])])}
        row[GPU] = Measurement(values=[np.float32([1.005])])
        check_agreement(row, precision)
        assert [result.status for result in row.values()] == ["", status]


@pytest.mark.parametrize(
    ("loss", "move", "status"), [(1, 1.02, ""), (1.02, 1, "wrong"), (1, 1.1, "wrong")]
)
def test_a_network_of_relus_has_slack_in_its_moves_alone(loss, move, status):
    row = {"jax": Measurement(values=[np.float32(1), np.float32([1])])}
    row["tracer"] = Measurement(values=[np.float32(loss), np.float32([move])])
    check_agreement(row, workload="mnist_cnn")
    assert row["tracer"].status == status


@pytest.mark.parametrize(("call", "rounds"), [(1e-5, 5), (0.2, 3), (3.0, 1)])
def test_slow_cases_get_fewer_rounds(call, rounds):
    result = Measurement()
    take_turns([(lambda calls: calls * call, result)], rounds=5, seconds=0.02, budget=0.5)
    assert result.rounds == pytest.approx([call] * rounds)


def test_a_peer_that_is_far_behind_gets_fewer_rounds():
    ours, *peers = results = [Measurement() for _ in range(4)]
    timers = [lambda calls, call=call: calls * call for call in (9e-4, 1e-4, 4e-4, 6e-4)]
    take_turns([*zip(timers, results, strict=True)], rounds=5, seconds=0.02, peers=peers)
    assert [len(result.rounds) for result in (ours, *peers)] == [5, 5, 5, 2]


@pytest.mark.parametrize("name", [name for name in EVERYTHING if name not in {"copy", *FRESH}])
def test_a_workload_follows_its_size(name):
    ops = frameworks.load("tracer", "cpu", None)

    def input_size(size):
        program = EVERYTHING[name].make(ops, np.random.default_rng(0), size)
        if isinstance(program, Training):
            assert tracer.eval_shape(program.loss, program.parameters, *program.data).shape == ()
            return sum(x.size for x in program.data)
        tracer.eval_shape(program.function, *program.arguments)
        return sum(x.size for x in program.arguments)

    assert input_size(3) < input_size(7)


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
@pytest.mark.parametrize(
    ("device", "export", "is_real"),
    [("H100", "other", True), ("H100", "standin_launches", False), ("A Stand-in", "other", False)],
)
def test_a_stand_in_driver_is_refused(device, export, is_real, tmp_path, monkeypatch):
    source = f"""
        #include <string.h>
        int cuInit(int flags) {{ return 0; }}
        int cuDeviceGet(int *device, int index) {{ return *device = 0; }}
        int cuDeviceGetName(char *to, int size, int device) {{ return !strcpy(to, "{device}"); }}
        void {export}(void) {{}}
    """
    library = str(tmp_path / "driver.so")
    compile_it = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compile_it, input=source, text=True, check=True)
    monkeypatch.setattr(card, "LIBRARY", library)
    if is_real:
        assert card.name() == device
    else:
        with pytest.raises(NotImplementedError, match="stand-in"):
            card.name()


class ScriptedWorker:
    """Size 2 fails and size 4 is too slow. After either, nothing works."""

    def __init__(self, framework, device, limit):
        self.cases, self.is_sound = set(), True

    def start(self, case):
        assert self.is_sound
        self.is_sound = case.size not in (2, 4)
        if not self.is_sound:
            raise (WorkerError if case.size == 2 else TooSlowError)("as scripted")
        self.cases.add(case)
        return 1.0, [np.ones(1)]

    def time(self, case, calls):
        assert self.is_sound and case in self.cases
        return float(calls * case.size)

    def load(self):
        """There is nothing to load, to forget or to close."""

    forget = close = load


@pytest.mark.parametrize(("at_once", "first_alone"), [(1, True), (2, False)])
def test_a_failure_costs_only_its_own_case(at_once, first_alone, monkeypatch):
    monkeypatch.setattr(schedule, "Worker", ScriptedWorker)
    sizes = {"a": [3, 1, 2, 4, 5], "b": [2, 5], "c": [5]}
    jobs = [{Case(name, size): [GPU] for size in sizes[name]} for name in sizes]
    with closing(schedule.Teams(schedule.Method(1, 0.02, 60, "gpu"))) as teams:
        cells = [
            row[GPU].status or row[GPU].call for _, row in teams.run(jobs, at_once, first_alone)
        ]
    assert cells == [1, "failed", 3, "too slow", "skipped", "failed", 5, 5]


def run_command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["devices", *map(str, arguments)])
    return command.main("devices", [sweep.SECTION, *kernels.SECTIONS])


def test_without_a_card_only_the_cpu_is_timed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(card, "LIBRARY", str(tmp_path / "absent.so"))
    sections = "--sections", "workloads", "bandwidth"
    assert run_command(monkeypatch, "update_loop", *sections, "--out", tmp_path) == 0
    assert "empty, since there is no CUDA driver" in capsys.readouterr().out

    (rows,) = Results.load(tmp_path / "results.json").sections.values()
    assert tuple(case.size for case in rows) == WORKLOADS["update_loop"].sizes
    assert all(list(row) == [CPU] and row[CPU].rounds for row in rows.values())


def test_saved_parts_are_reported_together(tmp_path, monkeypatch, capsys):
    small, large = Case("linreg", 10, "float32"), Case("linreg", 1000, "float32")
    ours = {
        "workloads": {small: {CPU: timed(1), GPU: timed(2)}, large: {CPU: timed(9), GPU: timed(3)}},
        "bandwidth": {Case("full_sum", 2**16, "float32"): {GPU: timed(1e-3)}},
        "products": {Case("matmul", 1000, "float32"): {GPU: timed(1e-4)}},
    }
    theirs = {
        "workloads": {small: {"jax": timed(8), "torch": timed(4)}},
        "bandwidth": {Case("copy", 2**16, "float32"): {"torch": timed(1.7e-3)}},
        "products": {Case("matmul", 1000, "float32"): {"torch": timed(5e-5)}},
    }
    files = tmp_path / "ours.json", tmp_path / "theirs.json"
    Results("a card", "float32", [CPU, GPU], sections=ours).save(files[0])
    Results("a card", "float32", ["jax", "torch"], sections=theirs).save(files[1])

    assert run_command(monkeypatch, "--redraw", *files, "--out", tmp_path) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert ["tutorials, geom. mean", *[""] * 4, "0.50", "4.00", "2.00"] in cells(lines)
    assert "linreg, by points: the GPU overtakes between 10 and 1,000" in lines
    assert "full_sum, 65,536 x 4,096 1,074 85% - -" in lines
    assert "1000 x 1000 x 1000, float32 20.0 - 40.0 50%" in lines
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")

    Results("a card", "tensorfloat32", ["jax"]).save(files[1])
    with pytest.raises(SystemExit):
        run_command(monkeypatch, "--redraw", *files, "--out", tmp_path)
    assert "one machine and precision" in capsys.readouterr().err
