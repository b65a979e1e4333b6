import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_same, eager_and_compiled
from tests.debug.lines import line_of
from tracer import checkpoint, debug, grad, jit, lax, vmap
from tracer.debug import instrumentation, profile


class Log(list):
    def note(self, x):
        """Twice `x`, which is logged."""
        debug.callback(lambda value: self.append(value.tolist()), x)
        return 2 * x


@pytest.fixture
def log():
    return Log()


@eager_and_compiled
def test_print_is_in_program_order_and_is_never_merged(run, capsys):
    def function(x):
        debug.print("start")
        debug.print("{} {x:.1f} {}", "x is", [1], x=x.sum(), ordered=True)
        for _ in range(2):
            debug.print("{0[1]}", x)

    function = run(function)
    function(np.array([1.0, 2.0]))
    function(np.array([3.0, 4.0]))
    lines = ["start", "x is 3.0 [1]", "2.0", "2.0", "start", "x is 7.0 [1]", "4.0", "4.0"]
    assert capsys.readouterr().out.splitlines() == lines


def test_a_format_that_does_not_fit_is_refused_while_tracing():
    for arguments, message in [(("{} {}", 1), "no argument"), (("x", 1), "f-string")]:
        with pytest.raises(ValueError, match=message):
            tracer.make_ir(lambda arguments=arguments: debug.print(*arguments))()
    with pytest.raises(TypeError, match="format string"):
        debug.print(tnp.ones(2))


def with_own_rule(f):
    function = tracer.custom_jvp(f)
    function.defjvps(lambda t, result, x: 2 * t)
    return function


THRICE = {
    "plain": lambda f, x: f(f(f(x))),
    "jit": lambda f, x: jit(f)(jit(f)(jit(f)(x))),
    "scan": lambda f, x: lax.scan(lambda c, _: (f(c), None), x, length=3)[0],
    "while": lambda f, x: lax.while_loop(lambda c: c < 5, f, x),
    "cond": lambda f, x: lax.cond(x > 0, lambda a: f(f(f(a))), f, x),
    "checkpoint": lambda f, x: checkpoint(lambda a: f(checkpoint(f)(f(a))))(x),
    "checkpointed loop": lambda f, x: checkpoint(lambda a: THRICE["while"](f, a))(x),
    "custom": lambda f, x: THRICE["scan"](with_own_rule(f), x),
    "custom in replays": lambda f, x: THRICE["while"](checkpoint(with_own_rule(f)), x),
}


@eager_and_compiled
@pytest.mark.parametrize("name", THRICE)
@pytest.mark.parametrize(
    "transform",
    [lambda f: f, grad, lambda f: grad(grad(f)), tracer.jacfwd, tracer.hessian],
    ids=["value", "grad", "second", "jacfwd", "hessian"],
)
def test_derivatives_repeat_no_effect(run, name, transform, log):
    run(transform(lambda x: tnp.sin(THRICE[name](log.note, x))))(1.0)
    assert log == [1, 2, 4]


@pytest.mark.parametrize("name", THRICE)
def test_branching_on_a_result_repeats_no_effect(name, log):
    def function(x):
        y = THRICE[name](log.note, x)
        return y if y > 0 else -y

    assert grad(function)(1.0) == 8
    assert log == [1, 2, 4]


@eager_and_compiled
def test_only_active_lanes_have_effects(run, log):
    x = np.array([1.0, 9.0, 3.0])
    run(vmap(log.note))(x)
    assert log == [1, 9, 3]
    log.clear()
    run(vmap(grad(lambda a: lax.cond(a < 5, log.note, lambda b: b, a))))(x)
    assert log == [1, 3]
    log.clear()
    run(vmap(lambda a: lax.while_loop(lambda c: c < 5, log.note, a)))(x)
    assert sorted(log) == [1, 2, 3, 4]


@eager_and_compiled
def test_an_effect_in_a_backward_function_belongs_to_the_backward_pass(run, log):
    spy = tracer.custom_vjp(lambda x: x)
    spy.defvjp(lambda x: (x, None), lambda _, g: (log.note(g),))

    def function(x):
        return lax.fori_loop(0, 2, lambda i, a: spy(log.note(a)), x * 10)

    assert run(grad(function))(1.0) == 160
    assert log == [10, 20, 1, 4]


@pytest.fixture(autouse=True)
def _one_call(monkeypatch):
    monkeypatch.setattr(instrumentation, "_SECONDS", 0)


def loss(w, xs):
    def cell(h, x):
        product = h @ w
        return np.tanh(product + x), None

    return lax.scan(cell, np.zeros(xs.shape[1:]), xs)[0].sum()


def test_kernels_in_loops_and_chains_are_tied_to_their_lines():
    result = profile(grad(loss), np.eye(64), np.ones((10, 256, 64)))
    products = [x for x in result.kernels if "dot" in x.operations]
    line = line_of(loss, "h @ w")
    assert {line, f"{line} (backward)"} <= {place for x in products for place in x.lines}
    assert all({line, f"{line} (backward)"} & set(x.lines) for x in products)
    inner = [x for x in products if "in repeat" in x.name and "in chain" in x.name]
    assert inner and all(x.runs % 10 == 0 for x in inner)
    assert all(x.name in repr(result) for x in result.kernels)


def test_a_short_loop_is_one_kernel_and_an_idle_branch_is_none():
    def function(x, a):
        x = lax.fori_loop(0, 1000, lambda i, x: np.sin(x), x)
        return lax.cond(x > 0, tnp.linalg.cholesky, np.exp, a)

    runs = {
        name: x.runs for x in profile(function, 1.0, np.eye(9)).kernels for name in x.operations
    }
    assert runs["sin"] == runs["cholesky"] == 1
    assert "exp" not in runs


def test_nothing_is_donated():
    x = tnp.ones(5000)
    profile(jit(lambda x: x + 1, donate_argnums=0), x)
    assert_same(x, np.ones(5000, x.dtype))


def test_what_cannot_be_timed_is_refused():
    with pytest.raises(TypeError, match="not only shapes"):
        profile(np.sin, tracer.ShapeDtypeStruct((3,), float))
    with pytest.raises(NotImplementedError, match="on the CPU"):
        profile(jit(np.sin, backend="gpu"), 1.0)
