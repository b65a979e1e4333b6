"""A short, seeded run of the fuzzer, and tests that it can find what it is meant to."""

import itertools
import time
from dataclasses import replace

import llvmlite
import numpy as np
import pytest
from hypothesis import Phase, given, settings

import tracer
from tests.fuzz import __main__ as command
from tests.fuzz.comparisons import COMPARISONS, Comparison, compare
from tests.fuzz.generator import KINDS, Formulas, draw
from tests.fuzz.programs import SCOPE, Program
from tests.fuzz.rounding import Reference
from tests.fuzz.trials import Recipe, possible_comparisons, recipes, run_trial
from tests.fuzz.workers import Worker, WorkerError
from tracer.core.dtypes import SUPPORTED
from tracer.core.primitive import REGISTRY

_TRIALS = {"tuned": 90, "any plan": 70, "derivatives": 40, "GPU": 30, "GPU, any plan": 50}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.gpu] * ("GPU" in name)) for name in COMPARISONS]
)
def test_random_programs_agree(name):
    if name not in possible_comparisons():
        pytest.skip(f"this machine does not run {name}")

    # A trial shrinks its own failure.
    @settings(max_examples=_TRIALS.get(name, 12), phases=[Phase.generate])
    @given(recipes(name))
    def agree(recipe):
        if failure := run_trial(recipe).failure:
            pytest.fail(f"This script fails:\n\n{failure}", pytrace=False)

    agree()


def _nodes(graph):
    for node in graph.nodes:
        yield node
        for subgraph in node.subgraphs:
            yield from _nodes(subgraph)


def _one_of_each_statement():
    """Each formula once, and then the kinds that make many choices, time after time."""
    seeds = itertools.count()
    formulas = [kind for kind in KINDS if isinstance(kind.write, Formulas)]
    single = [kind._replace(write=Formulas([x])) for kind in formulas for x in kind.write]
    for kind in single + [kind for kind in KINDS if kind not in formulas] * 80:
        draft = draw(next(seeds), 1, 100, [kind])
        is_custom = any("with_own" in value.expression for value in draft.values)
        transforms = ["tangent"] if is_custom else ["gradient"] * (kind not in single)
        yield replace(draft, transforms=transforms).program


def test_the_generator_reaches_every_primitive_and_dtype():
    missing = {*REGISTRY, *[dtype.name for dtype in SUPPORTED]}
    missing.remove("all_examples")  # `vmap` removes it as it records, so no back end meets it.
    for program in _one_of_each_statement():
        for node in _nodes(tracer.make_ir(program.define())(*program.arguments())):
            missing -= {node.primitive.name, *[var.type.dtype.name for var in node.outputs]}
        if not missing:
            break
    assert not missing


def _program(expression, shape=(50,), dtype="float32"):
    return Program(f"def program(x):\n    return [{expression}]", {"x": (shape, dtype)})


def _is_noticed(reference, results):
    try:
        reference.check(results)
    except AssertionError:
        return True
    return False


def test_a_small_error_in_one_element_is_noticed():
    noticed = []
    for seed in range(30):
        reference = Reference(draw(seed, 3, 100).program)
        wrong, *others = reference.results
        wrong = wrong.copy()
        old = wrong.flat[-1]
        error = 10**4 * np.finfo("float32" if "float32" in repr(reference.program) else float).eps
        wrong.flat[-1] = old + error * (1 + abs(old)) if wrong.dtype.kind == "f" else ~old
        noticed.append(_is_noticed(reference, [wrong, *others]))
    assert sum(noticed) >= 28


def test_one_term_missing_from_a_long_sum_is_noticed():
    reference = Reference(_program("x.sum()", (70_001,)))
    assert _is_noticed(reference, [reference.results[0] - np.float32(0.1)])


@pytest.mark.parametrize(
    "expression, exact",
    [("(x + 30_000) - 30_000", lambda x: x), ("x / 41 * 41 == x", lambda x: x == x)],
    ids=["cancellation", "tie"],
)
def test_ill_conditioning_excuses_a_difference(expression, exact):
    reference = Reference(_program(expression))
    results = [exact(*reference.arguments)]
    assert (results[0] != reference.results[0]).any()
    assert not _is_noticed(reference, results)
    assert reference.has_excused


def test_a_wrong_derivative_is_noticed(monkeypatch):
    def with_wrong_rule(function):
        custom = tracer.custom_jvp(function)
        custom.defjvp(lambda xs, ts: tracer.jvp(function, xs, [ts[0] * 1.001]))
        return custom

    program = _program("with_own_jvp(abs)(x)", dtype="float64")
    compare(program, Comparison("derivatives"))
    monkeypatch.setitem(SCOPE, "with_own_jvp", with_wrong_rule)
    with pytest.raises(AssertionError, match="differ from finite differences"):
        compare(program, Comparison("derivatives"))


def test_a_failure_is_shrunk_to_a_script_that_repeats_it(monkeypatch):
    def no_products(comparison, reference):
        assert " @ " not in reference.program.source, "a product"

    monkeypatch.setitem(COMPARISONS, "tuned", no_products)
    failures = (run_trial(Recipe(seed, ("tuned",))).failure for seed in range(100))
    script = next(filter(None, failures))
    assert script.count("\n    v") == 1
    with pytest.raises(AssertionError, match="a product"):
        exec(script, {})


def test_a_worker_that_dies_or_hangs_is_reported_with_its_program():
    worker = Worker()
    with pytest.raises(WorkerError, match="died of status 3"):
        worker.call(exec, "import os, tests.fuzz.workers as w; w.note('the program'); os._exit(3)")
    assert worker.last_note == "the program"
    assert worker.call(abs, -1) == 1
    worker.patience = 0.5
    with pytest.raises(WorkerError, match="hung"):
        worker.call(time.sleep, 100)


def test_the_command_ends_with_its_counts(capsys):
    assert command.main(["--count", "3", "--seed", "0", "--processes", "1", "--only", "tuned"]) == 0
    output = capsys.readouterr().out
    assert f"on llvmlite {llvmlite.__version__} " in output
    assert "# 3 distinct programs agreed" in output
    assert "      3 tuned\n" in output
