"""`+=` on what stands for a NumPy array gives NumPy's result, or raises."""

import numpy as np
import pytest

import tracer.numpy as tnp
from tracer import DTypeError, grad, jit, jvp, lax, vmap

X = np.arange(1.0, 13.0).reshape(3, 4)
TRANSFORMS = {
    "jit": jit,
    "jvp": lambda f: lambda x: jvp(f, (x,), (x,))[0],
    "vmap": lambda f: lambda x: vmap(f)(x[None])[0],
    "jit of jvp": lambda f: jit(lambda x: jvp(f, (x,), (x,))[0]),
    "jit of jit": lambda f: jit(lambda x: jit(f)(x)),
}


def kick(v, a):
    v += a


def function_of(source):
    """The last of the statements is what it returns."""
    *statements, result = source.split("; ")
    namespace = {"np": np, "tnp": tnp, "kick": kick, "lax": lax}
    exec("\n ".join(["def f(x):", *statements, f"return {result}"]), namespace)
    return namespace["f"]


LOST = [
    "kick(x, 1); x",
    "kick(x, 1); 0.0",
    "for row in x: row /= row.sum(); x",
    "for row in x: row /= row.sum(); 0.0",
    "y = x[1:]; y *= 2; x",
    "y = x[1:]; x *= 2; y",
    "y = x; y -= 1; x + y",
    "a, b = x[:2], x[1:]; a += 1; a + b",
    "y = x[0]; y += 1; y + x[0, 1]",
    "y = x * 2; kick(y, 1); y",
    "y = np.ones(4) - x; kick(y, 1); y",
    "y = np.sin(x) / x.sum(); kick(y, 1); y",
    "y = np.zeros_like(x); kick(y, x); y",
    "y = np.concatenate([x, x]); kick(y[4:], 1); y",
    "y = x.copy(); kick(y, tnp.ones(4)); y",
    "y = x[0, 0] * np.ones(2); kick(y, 1); y",
    "y = (x.T * 2).T; kick(y.reshape(-1), 1); y",
    "for y in [x, x * 2]: y **= 2; x",
    "y = x[:, :3]; y @= np.eye(3) * 2; x",
    "y = x > 2; z = y; z ^= True; 1.0 * y",
    "y = x[tnp.argmax(x[:, 0])]; y += 1; y + x",
    *[
        f"y = {view}; y += 1; y.sum() + x"
        for view in (
            "x.T", "x.mT", "x.real", "x[...]", "x[None]", "x.reshape(2, 6)", "x.ravel()",
            "x.squeeze()", "x.swapaxes(0, 1)", "x.view(float)", "x.conj()",
            "x.astype(float, copy=False)",
            "np.transpose(x)", "np.reshape(x, -1)", "np.flip(x)", "np.split(x, 3)[1]",
            "np.expand_dims(x, 0)", "np.atleast_2d(x, x)[1]", "np.einsum('ij->ji', x)",
        )
    ],
]  # fmt: skip
KEPT = [
    "x += 1; x",
    "x += x; x *= 2; x[1:]",
    "x /= x.sum(); np.log(x)",
    "y = x * 2; z = x * 2; y += 1; y + z + x",
    "y = x * 2; y += 1; x",
    "q, p = x[0], x[1]; p -= q; q += p; np.stack([q, p, x[2]])",
    "a, b = x[:, ::2], x[:, 1::2]; a += b; a * b",
    "a, b = np.split(x, 2, 1); a += b; a * b",
    "rows = []; for row in x: row /= row.sum();rows.append(row); np.stack(rows)",
    "first = x[0, 0]; x += 1; x * first",
    "t = x.sum(); start = t; t += 1; t * start",
    "y = x[:0]; y += 1; x",
    "total = 0; for row in x: total += row; total + x",
    "y = x.astype('f4'); y += x; y",
    "y = x.astype('i1'); y += np.full(4, 127); y * 1.0",
    "y = x * tnp.ones(4); skip = y; y += 1; y * skip",
    "y = tnp.asarray(x); y += 1; y * x",
    "y = tnp.asarray(x); x += 1; y * x",
    *[
        f"y = {copy}; y += 1; y.sum() + x"
        for copy in (
            "x.copy()", "+x", "x.flatten()", "x.astype(float)", "x[[0, 1]]", "x[np.arange(3)]",
            "np.copy(x)", "np.roll(x, 0)", "np.tile(x, 1)", "np.concatenate([x])", "tnp.sin(x)",
        )
    ],
]  # fmt: skip


@pytest.mark.parametrize("source", LOST)
def test_an_update_that_would_be_lost_raises(source):
    f = function_of(source)
    written = X.copy()
    # NumPy and rebinding really do differ here, in the result or in the caller's array.
    assert not np.array_equal(f(written), jit(f)(tnp.asarray(X))) or not np.array_equal(written, X)
    for transform in TRANSFORMS.values():
        with pytest.raises(TypeError, match=r"(?s)=` at .*Write `a = a \S+ b`"):
            transform(f)(X)


@pytest.mark.parametrize("source", KEPT)
def test_an_update_that_nothing_can_tell_from_rebinding_gives_numpys_result(source):
    f, given = function_of(source), X.copy()
    expected = f(X.copy())
    for name in ("jit", "jvp", "vmap"):
        found = TRANSFORMS[name](f)(given)
        assert found.dtype == expected.dtype and np.allclose(found, expected)
    assert np.array_equal(given, X)


def test_the_error_names_the_argument_and_the_line():
    message = rf"`\+=` at test_aliasing.py:{kick.__code__.co_firstlineno + 1} .* array `v`"
    with pytest.raises(TypeError, match=message):
        jit(kick)(X, 1.0)
    with pytest.raises(TypeError, match="would be lost"):
        grad(lambda v: kick(v, 1) or v.sum())(X)


@pytest.mark.parametrize("is_nested", [False, True])
def test_an_array_rebinds_whatever_the_cache_holds(is_nested):
    inner = jit(function_of("skip = x; x += 1; x * skip"))
    f = jit(lambda x: inner(x)) if is_nested else inner
    for _ in range(2):
        assert np.array_equal(f(tnp.asarray(X)), (X + 1) * X)
        with pytest.raises(TypeError, match="would be lost"):
            f(X)


def test_what_numpy_would_refuse_rebinds():
    assert jit(function_of("x += 0.5; x"))(np.arange(2)).tolist() == [0.5, 1.5]
    assert jit(function_of("x += np.ones((3, 2)); x"))(np.ones(2)).shape == (3, 2)


def test_the_carry_of_a_loop_is_an_array():
    def body(_, carry):
        skip = carry
        carry += 1
        return carry * skip

    assert jit(lambda x: lax.fori_loop(0, 1, body, x))(np.full(1, 2.0)).tolist() == [6]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_is_refused():
    m, x = np.matrix([[1.0, 2.0], [3.0, 4.0]]), np.ones((2, 2))
    square, times = jit(lambda a: a * a), lambda a: (a * m).sum()
    square(x)
    for call in (
        lambda: square(m),
        lambda: jit(times)(x),
        lambda: grad(times)(x),
        lambda: grad(lambda a: (a * a).sum())(m),
        lambda: m * tnp.ones((2, 2)),
        lambda: tnp.ones((2, 2)) * m,
    ):
        with pytest.raises(DTypeError, match=r"(?s)np\.matrix.*np\.asarray"):
            call()
    assert tnp.asarray(m).tolist() == m.tolist()
