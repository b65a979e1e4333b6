"""Every row of the table: against NumPy, compiled, batched and differentiated."""

import contextlib
import functools
import inspect
import itertools
import warnings

import numpy as np
import pytest

import tests.rows  # noqa: F401
import tracer
import tracer.numpy as tnp
from tests.cases import EXAMPLES, Case, drawn, dtypes_of, first_case, listed, ordinary, to_compile
from tests.checks import (
    arrays,
    assert_close,
    assert_same,
    batch_and_loop,
    check_derivatives,
    eager,
    float_outputs,
    on_each_backend,
)
from tests.operations import REFERENCE, ROWS, TRACER, public_functions
from tracer import tree
from tracer.core import dtypes
from tracer.core.array import placed
from tracer.core.devices import CPU
from tracer.core.graph import check
from tracer.core.primitive import REGISTRY
from tracer.primitives import parts_of

REFUSALS = (ValueError, IndexError, TypeError, ArithmeticError)
JOBS_IN_A_PROGRAM = 40
WITH_ARGUMENTS = [row for row in ROWS if row.shapes[0]]
DIFFERENTIABLE = [row for row in WITH_ARGUMENTS if row.differentiable and "f" in row.kinds]


def over(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.name)


@pytest.fixture(autouse=True)
def quiet_special_values():
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield


def ours(row, **options):
    return functools.partial(row.function, TRACER, **options)


def composed(function):
    """`function` run on placed arrays, which take none of the short cuts to NumPy."""
    return lambda *args: function(*[placed(x.copy(), False, CPU) for x in args])


@contextlib.contextmanager
def naming(case):
    try:
        yield
    except BaseException as error:
        error.add_note(f"In {case}. If such a size has no meaning, give the row a `least`.")
        raise


def is_refused(row, case):
    try:
        row.function(REFERENCE, *case.args, **case.options)
    except REFUSALS:
        return True
    return False


def accepted(row, count):
    """So many of the drawn cases that have a result, or all of them in a long run."""
    cases = (case for case in drawn(row) if not is_refused(row, case))
    return list(itertools.islice(cases, EXAMPLES or count))


def refilled(row, case, dtype, rng):
    return Case(ordinary(row, [x.shape for x in case.args], dtype, rng), case.options)


def weakness(results):
    return [x.weak for x in tree.leaves(results)]


def assert_matches(row, actual, expected):
    for got, wanted in zip(arrays(actual), arrays(expected), strict=True):
        if wanted.dtype.kind not in "fc":
            assert_same(got, wanted)
            continue
        limits = np.finfo(wanted.dtype)
        if row.elementwise:
            relative = row.ulps * limits.eps
            absolute = limits.eps if row.cancels else row.ulps * limits.smallest_subnormal
            np.testing.assert_allclose(got, wanted, relative, absolute, strict=True)
        else:
            assert_close(got, wanted, row.ulps * limits.eps)
        if row.signed_zeros and wanted.dtype.kind == "f":
            zeros = (wanted == 0) & (got == 0)
            assert_same(np.signbit(got[zeros]), np.signbit(wanted[zeros]))


@over(ROWS)
def test_eager_matches_numpy(row):
    for case in listed(row) + accepted(row, None):
        args, function = case.args, ours(row, **case.options)
        with naming(case):
            results = tree.leaves(eager(function)(*args))
            assert all(isinstance(result, tracer.Array) for result in results)
            if all(x.weak and x.dtype.kind in "fc" for x in results):
                # NumPy picks the narrowest float that holds the integers; we take the default.
                args = [x if x.dtype.kind == "f" else x.astype(np.float64) for x in args]
            expected = row.function(REFERENCE, *args, **case.options)
            assert_matches(row, results, expected)

            long_way = composed(function)(*case.args)
            assert_matches(row, long_way, expected)
            assert weakness(long_way) == weakness(results)


@over(WITH_ARGUMENTS)
def test_what_numpy_refuses_raises(row):
    for case in drawn(row):
        if is_refused(row, case):
            for run in eager, composed:
                with naming(case), pytest.raises(REFUSALS):
                    run(ours(row, **case.options))(*case.args)


@over([row for row in WITH_ARGUMENTS if not row.name.startswith(("index", "view", "erf"))])
def test_results_never_alias_numpy_operands(row):
    for case in listed(row) + accepted(row, None):
        with naming(case):
            results = arrays(ours(row, **case.options)(*case.args))
            assert not any(np.shares_memory(x, y) for x in results for y in case.args)


def run_compiled(jobs, backend):
    """Each job is a function and cases of one type. This gives each case with its result."""

    @functools.partial(tracer.jit, backend=backend)
    def compiled(arguments):
        return [function(*args) for (function, _), args in zip(jobs, arguments, strict=True)]

    for turn in range(max(len(cases) for _, cases in jobs)):
        results = compiled([cases[turn % len(cases)].args for _, cases in jobs])
        for (function, cases), result in zip(jobs, results, strict=True):
            if turn < len(cases):
                yield function, cases[turn], result


@on_each_backend
@over(ROWS)
def test_compiled_matches_eager(row, backend):
    """Values and a float32 gradient share a program, since even an empty one costs a compile."""

    @tracer.grad
    def gradient(args):
        parts = [x for y in float_outputs(ours(row))(*args) for x in parts_of(y)]
        return sum((tnp.arcsinh(x).sum() for x in parts), tnp.zeros(()))

    def gradients(*args):
        return gradient(args)

    groups = to_compile(row, backend) + [[case] for case in accepted(row, 2)]
    jobs = [(ours(row, **cases[0].options), cases) for cases in groups]
    if row in DIFFERENTIABLE:
        args = ordinary(row, row.shapes[0], dtypes.FLOAT32, np.random.default_rng(0))
        jobs.append((gradients, [Case(args, {})]))

    for start in range(0, len(jobs), JOBS_IN_A_PROGRAM):
        for function, case, result in run_compiled(jobs[start:][:JOBS_IN_A_PROGRAM], backend):
            with naming(case):
                expected = eager(function)(*case.args)
                if function is gradients:
                    assert all(x.dtype == np.float32 for x in expected)
                    assert_close(result, expected, 1e-4)
                else:
                    assert_matches(row, result, expected)
                    assert weakness(result) == weakness(expected)


def listed_then_drawn(row, count, dtype, rng):
    """Cases of ordinary values in one dtype."""
    cases = [Case(ordinary(row, shapes, dtype, rng), {}) for shapes in row.shapes]
    return cases, [refilled(row, case, dtype, rng) for case in accepted(row, count)]


@over(WITH_ARGUMENTS)
def test_vmap_matches_a_loop(row):
    rng, dtype = np.random.default_rng(0), dtypes_of(row)[-1]
    ways = list(itertools.product((0, -1, None), repeat=len(row.shapes[0])))[:-1]
    in_turn = itertools.cycle(rng.permutation(len(ways)))
    for index, case in enumerate(itertools.chain(*listed_then_drawn(row, 3, dtype, rng))):
        function = ours(row, **case.options)
        examples = [list(map(tnp.asarray, refilled(row, case, dtype, rng).args)) for _ in range(3)]
        for in_axes in ways if EXAMPLES or index == 0 else [ways[next(in_turn)]]:
            with naming(case):
                batch, expected = batch_and_loop(function, examples, in_axes)
                assert_close(tracer.vmap(function, in_axes)(*batch), expected, 1e-13)


@over(DIFFERENTIABLE)
@pytest.mark.slow
def test_derivatives_match_finite_differences(row):
    rng = np.random.default_rng(0)
    fixed, random = listed_then_drawn(row, 2, dtypes.FLOAT64, rng)
    for cases in fixed if EXAMPLES else fixed[:2], random:
        for index, case in enumerate(cases):
            expected = arrays(row.function(REFERENCE, *case.args, **case.options))
            if case is not fixed[0] and not all(np.isfinite(x).all() for x in expected):
                continue  # Such as the mean of nothing, which has no differences.
            with naming(case):
                function = ours(row, **case.options)
                check_derivatives(function, case.args, 2 if EXAMPLES or index == 0 else 1)


def first_arguments(row):
    return [tnp.asarray(x) for x in first_case(row).args]


def test_draws_reach_the_edges():
    cases = [case for row in ROWS if row.axis for case in drawn(row)]
    shapes = {x.shape for case in cases for x in case.args}
    assert {len(shape) for shape in shapes} == set(range(5))
    assert {0, 1, 17} <= set().union(*shapes)
    assert {x.dtype for case in cases for x in case.args} == set(dtypes.REAL)
    assert {None, (), -2, 1} <= {case.options.get("axis", 0) for case in cases}


def test_rows_have_distinct_names():
    assert len({row.name for row in ROWS}) == len(ROWS)


def test_every_primitive_is_reached_by_a_row():
    graphs = [tracer.make_ir(ours(row))(*first_arguments(row)) for row in ROWS]
    for graph in graphs:
        check(graph)
    reached = {node.primitive.name for graph in graphs for node in graph.nodes}
    # `vmap` removes this one as it records, so the row of collectives leaves no node of it.
    assert set(REGISTRY) - reached == {"all_examples"}


class Recorder:
    """A namespace that notes which functions are taken from it."""

    def __init__(self, namespace, taken):
        self.namespace, self.taken = namespace, taken

    def __getattr__(self, name):
        value = getattr(self.namespace, name)
        self.taken.add(value)
        return Recorder(value, self.taken) if inspect.ismodule(value) else value


def test_every_public_function_is_reached_by_a_row():
    taken = set()
    for row in ROWS:
        row.function(Recorder(TRACER, taken), *first_arguments(row))
    functions = public_functions()
    assert {"tracer.numpy.sum", "tracer.nn.relu", "tracer.scipy.special.erf"} < functions.keys()
    assert [name for name, function in functions.items() if function not in taken] == []
