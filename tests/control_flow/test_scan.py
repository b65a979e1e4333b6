import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, assert_same, eager_and_compiled
from tests.control_flow.flow import check_every_transform, count_compilations, samples
from tracer import lax, tree


def python_scan(f, carry, xs=None, length=None, reverse=False):
    steps = range(length or len(tree.leaves(xs)[0]))
    ys = {}
    for i in reversed(steps) if reverse else steps:
        carry, ys[i] = f(carry, tree.map(lambda x, i=i: x[i], xs))
    return carry, tree.map(lambda *rows: tnp.stack(rows), *(ys[i] for i in steps))


def recurrent(scan, w, h, xs):
    return scan(lambda h, x: (tnp.tanh(h @ w + x), h * x), h, xs)


def gated(scan, w, u, xs):
    def cell(h, x):
        gates = x @ w + h @ u
        keep = tracer.nn.sigmoid(gates[:, :8])
        h = keep * h + (1 - keep) * tnp.tanh(gates[:, 8:])
        return h, h @ w

    return scan(cell, tnp.zeros((2, 8)), xs, reverse=True)


def outer_products(scan, w, xs):
    return scan(lambda h, x: (tnp.tanh(w @ h + (w * w) @ x), h), tnp.ones(8), xs)


def rotating(scan, a, xs):
    """The dependence on `a` takes three steps to reach every carry."""

    def step(carry, x):
        p, q, r = carry["values"]
        return {"values": (q * x, r + 1, tnp.sin(p)), "count": carry["count"] + 1}, (q, a, x)

    return scan(step, {"values": (a, 1.0, 2.0), "count": 0}, xs)


def nested(scan, a, xs):
    def outer(total, row):
        last, ys = scan(lambda c, x: (tnp.sin(c * a) + x * total, c), total, row, reverse=True)
        return last * tnp.exp(a), ys

    return scan(outer, a, xs)


def indexed(scan, x, a):
    x = tnp.asarray(x)

    def step(carry, _):
        i, y = carry
        return (i + 1, y.at[i].set(y[i - 1] * x[i] * a)), x[3 - i] * y[0]

    return scan(step, (0, x), length=4)


def with_calls(scan, a, xs):
    inner = tracer.jit(lambda c, x, a: (tnp.cos(a) * c + x, a))
    return scan(lambda c, x: inner(c, x, a), a, xs)


def overwritten(scan, a, xs):
    return scan(lambda c, x: ((x * c[1], c[1], 3.0), c[0] * c[2]), (a, a, a), xs)


PROGRAMS = {
    recurrent: [(3, 3), (3,), (5, 3)],
    gated: [(8, 16), (8, 16), (3, 2, 8)],
    outer_products: [(8, 8), (3, 8)],
    rotating: [(), (5,)],
    nested: [(), (3, 2)],
    indexed: [(4,), ()],
    with_calls: [(2,), (3, 2)],
    overwritten: [(), (3,)],
}
each_program = pytest.mark.parametrize("program", PROGRAMS, ids=lambda f: f.__name__)


@each_program
@eager_and_compiled
def test_a_scan_is_a_python_loop(program, run):
    args = samples(PROGRAMS[program])
    expected = program(python_scan, *map(tnp.asarray, args))
    found = run(lambda *xs: program(lax.scan, *xs))(*args)
    assert tree.structure(found) == tree.structure(expected)
    assert_close(found, expected, 1e-13)


@each_program
def test_every_transform(program):
    check_every_transform(lambda *xs: program(lax.scan, *xs), PROGRAMS[program])


def test_a_third_derivative():
    def power(x):
        return lax.fori_loop(0, 5, lambda _, y: y * x, 1.0)

    assert tracer.grad(tracer.grad(tracer.grad(power)))(2.0) == 5 * 4 * 3 * 2**2


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("unroll", [2, 3, 7, 0, True, False])
def test_unrolling_changes_no_value(unroll, reverse):
    def step(c, x):
        return 2 * c + x, c

    xs = np.arange(12).reshape(6, 2)[:5]
    expected = python_scan(step, tnp.zeros(2, int), tnp.asarray(xs), reverse=reverse)
    assert_same(lax.scan(step, np.zeros(2, int), xs, reverse=reverse, unroll=unroll), expected)


def test_unrolling_shortens_the_loop():
    graph = tracer.make_ir(lambda xs: lax.scan(lambda c, x: (c + x, c), 0.0, xs, unroll=4))
    loops = [node for node in graph(np.ones(13)).nodes if node.primitive.name == "scan"]
    assert [node.params["length"] for node in loops] == [3, 1]


@eager_and_compiled
def test_no_steps_leave_the_carry_and_its_cotangent(run):
    def function(c, xs):
        return lax.scan(lambda c, x: (c * x, c), c, xs)

    def pulled(c, xs):
        return tracer.vjp(function, c, xs)[1]((np.array([3.0, 4.0]), np.zeros((0, 2))))

    c, xs = np.array([1.0, 2.0]), np.zeros((0, 2))
    assert_same(run(function)(c, xs), (c, xs))
    assert_same(run(pulled)(c, xs), (np.array([3.0, 4.0]), xs))


def test_a_weak_carry_takes_the_dtype_of_the_body():
    xs = np.ones(3, np.float32)
    (a, b, count), ys = lax.scan(lambda c, x: ((c[0] + x, c[0], c[2] + 1), c[1]), (0.0, 0, 0), xs)
    assert_same((a, b, ys), (np.float32(3), np.float32(2), np.array([0, 0, 1], np.float32)))
    assert (a.weak, b.weak, count.weak) == (False, False, True)
    assert lax.scan(lambda c, x: (0.0, c), np.float32(1), xs)[0].dtype == np.float32


def test_formulas_are_stabilised_in_a_body():
    def function(xs):
        return lax.scan(lambda c, x: (c + tnp.log(1 + tnp.exp(x)), None), 0.0, xs)[0]

    assert_same(tracer.value_and_grad(function)(np.array([1000.0, 1000.0])), (2000.0, np.ones(2)))


def test_a_branch_not_taken_in_a_body_gives_no_nan():
    def function(a, xs):
        return lax.map(lambda x: tnp.where(x > 0, tnp.sqrt(x), 0) * a, xs).sum()

    found = tracer.grad(function, (0, 1))(1.0, np.array([-1.0, 4.0]))
    assert_same(found, (2.0, np.array([0, 0.25])))


def test_a_carry_that_the_result_ignores_gives_no_nan():
    def function(x):
        return lax.fori_loop(0, 3, lambda _, c: (c[0] * 2, tnp.sqrt(c[1])), (x, x))

    assert tracer.grad(function, has_aux=True)(-1.0)[0] == 8


@eager_and_compiled
def test_an_index_error_leaves_a_loop_whose_results_are_unused(run):
    def function(x):
        lax.fori_loop(0, 5, lambda i, total: total + x[i], 0.0)
        return x

    with pytest.raises(IndexError, match=r"Index 3 .* size 3"):
        run(function)(np.ones(3))


TRANSFORMS = {
    "plain": lambda f: f,
    "grad": tracer.grad,
    "vmap": lambda f: lambda w, xs: tracer.vmap(f, (None, 1))(w, xs),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_same_loop_on_other_data_is_compiled_once(transform, monkeypatch):
    def function(w, xs):
        return lax.scan(lambda c, x: (tnp.sin(c * w) + x * scale, None), w, xs)[0].sum()

    compilations = count_compilations(monkeypatch)
    counts, results = [], []
    for seed in range(3):
        w, scale, xs = samples([(2,), (2,), (7, 2)], seed)
        results.append(np.asarray(TRANSFORMS[transform](function)(w, xs)).sum())
        counts.append(len(compilations))
    assert counts[0] == counts[-1] > 0
    assert len(set(results)) == 3


def test_a_result_does_not_alias_a_numpy_operand():
    init, xs = np.ones(2), np.ones((3, 2))
    results = lax.scan(lambda c, x: (c, x), init, xs)
    init[...] = xs[...] = 0
    assert_same(results, (np.ones(2), np.ones((3, 2))))


def keep(carry, x):
    return carry, None


MISUSES = {
    r"`carry\['h'\]` goes in as f64\[2\] and comes out as f64\[4\]": (
        tracer.ShapeError,
        lambda: lax.scan(lambda c, x: ({"h": tnp.tile(c["h"], 2)}, x), {"h": np.ones(2)}, length=2),
    ),
    r"`carry\[1\]` goes in as f32\[\] and comes out as f64\[\]": (
        tracer.DTypeError,
        lambda: lax.scan(lambda c, x: ((c[0], x), x), (0, np.float32(0)), np.ones(2)),
    ),
    r"carry like the one it takes, but .* becomes": (
        TypeError,
        lambda: lax.scan(lambda c, x: ([c], x), 0.0, length=2),
    ),
    "returns a pair": (TypeError, lambda: lax.scan(lambda c, x: c, 0.0, length=2)),
    r"2 for `xs\['a'\]`, 3 for `xs\['b'\]`": (
        tracer.ShapeError,
        lambda: lax.scan(keep, 0.0, {"a": np.ones(2), "b": np.ones(3)}),
    ),
    "3 for `length`, 2 for `xs`": (tracer.ShapeError, lambda: lax.scan(keep, 0.0, np.ones(2), 3)),
    "-1 for `length`": (tracer.ShapeError, lambda: lax.scan(keep, 0.0, length=-1)),
    r"f64\[\] for `xs\[0\]`": (tracer.ShapeError, lambda: lax.scan(keep, 0.0, (1.0,))),
    "or a `length`": (ValueError, lambda: lax.scan(keep, 0.0)),
    "`unroll` must": (ValueError, lambda: lax.scan(keep, 0.0, length=2, unroll=-1)),
    r"cannot trace `init\[0\]`": (TypeError, lambda: lax.scan(keep, ["a"], length=2)),
    "argument `c` of `scan`": (
        tracer.ConcretizationError,
        lambda: lax.scan(lambda c, x: (c if c > 0 else -c, x), 0.0, length=2),
    ),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_explained(message):
    error, function = MISUSES[message]
    with pytest.raises(error, match=message):
        function()
