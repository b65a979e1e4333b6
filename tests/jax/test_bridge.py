"""`tracer.jax` as users meet it: `jit`, `enable`, `from_jax`, the command, and what XLA keeps."""

import gc
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tracer
import tracer.jax
from tests.checks import assert_close, on_each_backend
from tracer.backends.runtime import xla_ffi

X = np.linspace(-1, 2, 6, dtype=np.float32)


def smoothed(x):
    return lax.scan(lambda total, y: (jnp.tanh(total + y),) * 2, 0.0, x)[1]


def calls_in(function, *args):
    return function.lower(*args).as_text().count("custom_call @tracer_call")


@pytest.fixture
def enabled():
    tracer.jax.enable()
    yield
    tracer.jax.disable()


def run_script(tmp_path, text, *arguments, **options):
    (script := tmp_path / "script.py").write_text(text)
    command = [sys.executable, "-m", "tracer.jax", script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: jax.grad(lambda x: f(x).sum()),
        jax.jacfwd,
        lambda f: lambda x: jax.vmap(f)(jnp.stack([x, -x])),
    ],
)
def test_jit_holds_inside_and_outside_jaxs_transforms(transform):
    ours, expected = transform(tracer.jax.jit(smoothed)), transform(smoothed)(X)
    assert_close(ours(X), expected, 1e-6)
    assert_close(jax.jit(ours)(X), expected, 1e-6)
    assert calls_in(jax.jit(ours), X) >= 1
    assert "stablehlo.while" not in jax.jit(ours).lower(X).as_text()


def test_jit_takes_jaxs_options():
    @tracer.jax.jit(static_argnames="power", donate_argnums=0)
    def raised(x, power):
        return x**power

    x = jnp.arange(20_000.0) / 20_000
    expected = np.array(x) ** 2
    assert_close(raised(x, power=2), expected, 1e-6)
    assert x.is_deleted()


def test_an_operand_that_is_not_donated_stays():
    x = jnp.zeros(20_000)
    assert tracer.jax.jit(lambda x: x.at[3].set(1))(x)[3] == 1
    assert not x.any()


def test_enable_takes_loops_but_not_single_operations_and_disable_undoes_it():
    looping = jax.jit(smoothed)
    expected = looping(X)
    tracer.jax.enable()
    try:
        assert (calls_in(looping, X), calls_in(jax.jit(jnp.sin), X)) == (1, 0)
        assert_close(looping(X), expected, 1e-6)
        assert "tracer_call" not in jax.export.export(looping)(X).mlir_module()
    finally:
        tracer.jax.disable()
    assert calls_in(looping, X) == 0


def test_xla_keeps_what_has_no_translation_and_the_log_says_why(enabled, caplog):
    def mixed(x):
        def step(y, _):
            return smoothed(smoothed(y).astype("bfloat16").astype("f4")), None

        return lax.scan(step, x, length=3)[0]

    with caplog.at_level(logging.INFO, "tracer.jax"):
        found = jax.jit(mixed)(X)
    assert "XLA keeps a `scan`" in caplog.text and "bfloat16" in caplog.text
    assert calls_in(jax.jit(mixed), X) == 2
    with jax.disable_jit():
        assert_close(found, mixed(X), 1e-6)
    with pytest.raises(NotImplementedError, match="bfloat16"):
        tracer.jax.jit(mixed, strict=True)(X)


def test_ordered_effects_keep_their_order_around_what_xla_keeps():
    seen = []

    def note(x):
        jax.debug.callback(lambda x: seen.append(int(x)), x, ordered=True)

    def f(x):
        lax.fori_loop(0, 3, lambda i, _: note(i), None)
        note(x.astype("bfloat16"))
        note(x + 1)

    tracer.jax.jit(f)(np.float32(7))
    jax.effects_barrier()
    assert seen == [0, 1, 2, 7, 8]


def test_a_callback_gives_values_and_its_error_arrives_as_jaxs():
    def checked(x):
        if x.min() < -5:
            raise ValueError("too low")
        return np.sqrt(abs(x))

    f = tracer.jax.jit(lambda x: jax.pure_callback(checked, x, x), strict=True)
    with pytest.raises(jax.errors.JaxRuntimeError, match="ValueError: too low"):
        f(X - 9).block_until_ready()
    assert_close(f(X), np.sqrt(abs(X)), 1e-7)
    with pytest.raises(jax.errors.JaxRuntimeError, match="must give"):
        tracer.jax.jit(lambda x: jax.pure_callback(np.sum, x, x))(X).block_until_ready()


@pytest.mark.skipif(sys.platform != "linux", reason="it sets the process's cores")
def test_a_callback_may_use_jax_when_xla_has_one_thread(tmp_path):
    text = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, jax.numpy as jnp, tracer.jax
a = jnp.ones((400, 400))
def f(x):
    return jax.pure_callback(lambda y: (a @ a)[0] + y, x[0], (x.astype("bfloat16") @ x)[0])
print(tracer.jax.jit(f)(a)[0])
"""
    assert run_script(tmp_path, text) == "800.0\n"


def test_threads_may_call_one_program_at_once():
    f = tracer.jax.jit(lambda x: jnp.sort(jnp.cumsum(x) * -1) + x.sum())
    inputs = [np.full(50_000, n, np.int32) for n in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for x, found in zip(inputs, pool.map(f, inputs), strict=True):
            np.testing.assert_array_equal(found, np.sort(-np.cumsum(x)) + x.sum())


def test_a_program_is_unloaded_once_xla_has_dropped_it():
    kept = tracer.jax.jit(smoothed).lower(X).compile()
    counts = []
    for n in range(4):
        tracer.jax.jit(lambda x, n=n: x + n)(X).block_until_ready()
        jax.clear_caches()
        gc.collect()
        counts.append(len(xla_ffi._programs))
    assert counts[1] == counts[3]
    assert_close(kept(X), smoothed(X), 1e-6)


def test_an_executable_from_another_process_is_refused_and_jaxs_cache_is_safe(tmp_path):
    text = """
import pathlib, pickle, jax, numpy as np
from jax.experimental import serialize_executable as serial
f = jax.jit(lambda x: jax.lax.fori_loop(0, 5, lambda i, y: 2 * y, x))
print(f(1.0))
saved = pathlib.Path("saved")
if saved.exists():
    try:
        serial.deserialize_and_load(*pickle.loads(saved.read_bytes()))(1.0).block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        print(error)
saved.write_bytes(pickle.dumps(serial.serialize(f.lower(1.0).compile())))
"""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": "cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (run_script(tmp_path, text, cwd=tmp_path, env=os.environ | cache) for _ in "12")
    assert first == "32.0\n"
    assert second.startswith(first) and "Compile it again" in second


def test_the_command_lets_a_script_configure_jax_and_read_its_arguments(tmp_path):
    text = """
import os, sys
os.environ["JAX_ENABLE_X64"] = "1"
import jax
f = jax.jit(lambda x: jax.lax.fori_loop(0, 5, lambda i, y: 2 * y, x))
print(__name__, sys.argv[1:], f(1.0).dtype, "tracer_call" in f.lower(1.0).as_text())
"""
    assert (
        run_script(tmp_path, text, "--strict", "a") == "__main__ ['--strict', 'a'] float64 True\n"
    )


def test_an_unknown_version_of_jax_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "9.9.9")
    with pytest.raises(ImportError, match=r"got 9\.9\.9"):
        tracer.jax.enable()


def test_importing_tracer_does_not_import_jax():
    code = "import sys, tracer.jax; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@on_each_backend
def test_from_jax_works_under_our_transforms_with_jaxs_own_derivatives(backend):
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, slope: (jnp.clip(slope, -0.3, 0.3),))

    def f(inputs, count):
        return {"total": (smoothed(clipped(inputs["x"])) ** 2).sum() * count, "next": count + 1}

    def slopes(api, f):
        return api.vmap(api.grad(lambda x: f({"x": x}, np.int32(3))["total"]))

    rows, ours = np.stack([X, X / 2]), tracer.jax.from_jax(f)
    assert_close(
        tracer.jit(slopes(tracer, ours), backend=backend)(rows), slopes(jax, f)(rows), 1e-5
    )
    assert_close(ours({"x": X}, np.int32(3)), f({"x": X}, np.int32(3)), 1e-6)


def test_from_jax_has_forward_and_second_derivatives():
    def f(x):
        return smoothed(x).prod()

    ours = tracer.jax.from_jax(f)
    assert_close(tracer.jacfwd(ours)(X), jax.grad(f)(X), 1e-5)
    assert_close(tracer.hessian(ours)(X), jax.hessian(f)(X), 1e-5)


def test_a_stream_that_tracer_lacks_stays_with_xla():
    def drawn(key):
        with jax.threefry_partitionable(False):
            return jax.random.bits(key, (5,))

    key = jax.random.key(0)
    np.testing.assert_array_equal(tracer.jax.jit(drawn)(key), drawn(key))
