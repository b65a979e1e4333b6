import threading

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_same, on_each_backend
from tests.debug.lines import line_of
from tracer import debug_nans, grad, jit, lax, vmap

X = np.array([1.0, -2.0, 3.0])


def blame(function, *args):
    with debug_nans(), pytest.raises(FloatingPointError) as caught:
        function(*args)
    return str(caught.value)


def two_faults(x):
    masked = np.where(x > 0, np.sqrt(x), 0)
    first = np.log(x)
    second = np.arcsin(x)
    return second + np.exp(masked + first).max()


@on_each_backend
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_first_nan_that_is_not_masked_is_blamed_in_a_compiled_function(backend, dtype):
    function, x = jit(two_faults, backend=backend), X.astype(dtype)
    assert np.isnan(function(x).tolist()).all()
    expected = f"`log` made a NaN at {line_of(two_faults, 'np.log')}, as log(-2.0)."
    assert blame(function, x).startswith(expected)
    assert np.isnan(function(x).tolist()).all()


def test_only_the_elements_that_are_kept_count():
    def function(x):
        both = np.stack([np.sqrt(x), np.log(x)]).astype(np.float32)
        return np.tanh(both.max(axis=1))[1]

    assert blame(jit(function), X).startswith("`log` made")


def length(x):
    squares = np.sum(x * x)
    return np.sqrt(squares)


@pytest.mark.parametrize(
    "gradient",
    [grad(length), jit(grad(length)), grad(jit(length)), lambda x: vmap(grad(length))(x[None])],
    ids=["eager", "jit", "of jit", "vmap"],
)
def test_a_backward_nan_is_blamed_on_its_forward_line(gradient):
    message = blame(gradient, np.zeros(3))
    assert f"made a NaN in the backward pass at {line_of(length, 'np.sum')}" in message
    assert f"in the derivative of `sqrt`, at {line_of(length, 'np.sqrt')}." in message


def scanned(x):
    def step(total, row):
        return lax.cond(row < 2, lambda: np.sqrt(total + row), lambda: total), total

    return lax.scan(step, 0.0, x)[1]


def counted(x):
    def step(carry):
        return carry[0] + 1, np.log(carry[1])

    return lax.while_loop(lambda carry: carry[0] < 5, step, (0, x[2]))


@pytest.mark.parametrize("run", [lambda f: f, jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("loop", "name", "step"), [(scanned, "sqrt", 1), (counted, "log", 3)])
def test_a_nan_in_a_loop_is_named_with_its_step(run, loop, name, step):
    place = f"{line_of(loop, f'np.{name}')}, in step {step} of the loop at "
    assert blame(run(loop), X).startswith(f"`{name}` made a NaN at {place}")


def test_masked_and_given_nans_are_no_fault():
    gaps = np.array([np.nan, 1.0, 2.0])
    with debug_nans():
        assert_same(jit(lambda x: np.where(x > 0, np.sqrt(x), 0))(X)[:2], np.array([1.0, 0]))
        assert np.isnan(jit(lambda x, y: np.where(x > 0, np.log(x), y.max()))(X, gaps)[1])
        assert np.isnan(jit(lambda x: np.cumsum(x * gaps) @ x)(X))
        for scalar in np.nan, np.float32("nan"), tnp.asarray(np.nan):
            assert np.isnan(jit(lambda x, y: np.exp(x * y).sum())(X.astype("f4"), scalar))
        assert np.isnan(grad(lambda x: np.sin(x) if x != 0 else x)(np.nan))


def test_a_function_that_looks_for_nans_only_passes_them_on():
    with debug_nans():
        assert np.isnan(jit(np.median)(np.array([np.nan, 1, 2])))
    assert blame(jit(lambda x: np.median(np.log(x))), X).startswith("`log` made")
    assert "from a constant NaN" in blame(jit(lambda x: x.at[5].get(mode="fill")), X)


def test_a_given_nan_does_not_hide_a_new_one():
    rows = np.array([[np.nan, 1], [np.inf, -np.inf]])
    assert blame(jit(lambda x: x.sum(axis=1)), rows).startswith("`reduce_sum` made")
    assert blame(jit(lambda x: x[0, 0] + np.log(x[1, 1])), rows).startswith("`log` made")


def test_a_library_function_is_blamed_on_each_of_its_callers():
    root = jit(tnp.sqrt)

    def first(x):
        return root(x)

    def second(x):
        return root(x) + 1

    for caller in first, second:
        assert line_of(caller, "root(x)") in blame(jit(caller), X)


def test_effects_happen_once_and_arguments_survive(capsys):
    def noisy(x):
        tracer.debug.print("ran")
        return np.log(x)

    x = tnp.asarray(X)
    assert blame(jit(noisy, donate_argnums=0), x).startswith("`log` made")
    assert capsys.readouterr().out == "ran\n"
    assert_same(x, X)


def test_it_holds_on_one_thread_and_until_its_end():
    function, results = jit(np.log), []
    with debug_nans():
        thread = threading.Thread(target=lambda: results.append(function(X)))
        thread.start()
        thread.join()
        with debug_nans(False):
            results.append(function(X))
        with pytest.raises(FloatingPointError):
            function(X)
    assert np.isnan([x[1] for x in [*results, function(X)]]).tolist() == [True] * 3
    assert not tracer.core.tracing.OPEN_TRACES


def test_a_function_is_no_flag():
    with pytest.raises(TypeError, match=r"@debug_nans\(\)"):
        debug_nans(length)


def test_only_an_elementwise_operation_is_shown_with_operands():
    with tracer.debug_nans(), pytest.raises(FloatingPointError, match=r"`cumulate`.*:\d+\.\n"):
        tracer.jit(lambda x: np.cumsum(x))(np.array([np.inf, -np.inf]))
