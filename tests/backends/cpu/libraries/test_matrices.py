"""Native linear algebra: its place in a program, each method, and threads."""

import numpy as np
import pytest
import scipy.linalg

import tracer
import tracer.numpy as tnp
from tests.backends.programs import Compiled, normal
from tests.checks import assert_close, assert_same, on_each_backend
from tests.processes import run_python
from tracer import debug, lax
from tracer.backends.cpu.libraries import orthogonal
from tracer.backends.cpu.libraries.lapack import integer_of
from tracer.backends.loop_ir.steps import WORLD, NativeCall
from tracer.numpy import linalg
from tracer.scipy.linalg import cho_solve, lu_factor, lu_solve, solve_triangular


def definite(*shape, dtype=np.float64):
    a = normal(*shape, shape[-1], dtype=dtype)
    return a @ a.mT / shape[-1] + np.eye(shape[-1], dtype=dtype)


def test_calls_work_on_arrays_where_they_lie_and_need_no_python():
    def solve(a, b):
        return solve_triangular(linalg.cholesky(a).T, linalg.solve(a, b))

    compiled = Compiled(solve, definite(20), np.ones((20, 3)))
    assert [type(step) for step in compiled.steps] == [NativeCall] * 4
    assert not compiled.program.callbacks
    assert all(str(step.job.address) not in compiled.text for step in compiled.steps)


def test_a_call_keeps_no_donated_memory_alive_and_waits_for_no_effect():
    def step(x, a):
        doubled = 2 * x
        return doubled, linalg.cholesky(a + doubled.sum())

    compiled = Compiled(step, np.ones(5000), definite(3), donated=[0])
    assert compiled.program.results[0].overwrites is compiled.program.inputs[0]
    noisy = Compiled(lambda a: (debug.print("{}", a), linalg.inv(a)), definite(3))
    assert not any(WORLD in step.writes for step in noisy.steps if isinstance(step, NativeCall))


@on_each_backend
def test_calls_in_loops_and_branches_with_donated_arguments(backend):
    def iterate(x, matrices):
        def step(x, a):
            x = lax.cond(a[0, 1] > 0, lambda: linalg.solve(a, x), lambda: linalg.inv(a) @ x)
            return x, linalg.cholesky(a)

        return lax.scan(step, x, matrices)

    matrices, x = definite(6, 3), normal(3, 2, dtype=float)
    expected = np.linalg.solve(np.linalg.multi_dot(matrices), x), np.linalg.cholesky(matrices)
    compiled = tracer.jit(iterate, donate_argnums=(0, 1), backend=backend)
    assert_close(compiled(tnp.asarray(x), tnp.asarray(matrices)), expected, 1e-14)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(128,), (129,), (2, 300), (513,), (1025,)])
def test_matrices_of_several_blocks(shape, dtype):
    a, tolerance = definite(*shape, dtype=dtype), 100 * np.finfo(dtype).eps
    factor, inverse = linalg.cholesky(a), np.linalg.inv(a)
    assert_close(factor, np.linalg.cholesky(a), tolerance)
    assert_close(cho_solve((factor, True), np.eye(shape[-1], dtype=dtype)), inverse, tolerance)
    assert_close(linalg.inv(a[..., ::-1, :]), inverse[..., ::-1], tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(19, 1), (19, 3), (21, 10), (1, 7), (2, 41)], ids=str)
def test_groups_and_panels_with_every_remainder(shape, dtype):
    """The last matrix but one is not finite, and harms no other."""
    a, tolerance = definite(*shape, dtype=dtype), 100 * np.finfo(dtype).eps
    order = np.argsort(normal(*shape))[..., None]
    shuffled, factor = np.take_along_axis(a, order, 1), np.linalg.cholesky(a)
    spoilt = np.zeros((len(a), 1, 1), dtype)
    spoilt[-2:-1] = np.nan
    unread = np.triu(np.full_like(a, np.nan), 1)
    assert_close(linalg.cholesky(a + unread + spoilt), factor + spoilt, tolerance)
    factors = lu_factor(shuffled + spoilt)
    for columns in (1, 5, 70):
        b = normal(*shape, columns, dtype=dtype)
        for trans in (0, 1):
            matrix, triangle = (x.mT if trans else x for x in (shuffled, factor))
            expected = np.linalg.solve(matrix, b) + spoilt
            assert_close(lu_solve(factors, b, trans), expected, tolerance)
            found = solve_triangular(factor + unread, b, trans, lower=True)
            assert_close(found, np.linalg.solve(triangle, b), tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_panel_divides_by_a_subnormal_pivot(dtype):
    a = np.diag(np.arange(1, 8, dtype=dtype)) * np.finfo(dtype).smallest_subnormal
    assert_close(linalg.solve(a, a), np.eye(7, dtype=dtype), 2 * np.finfo(dtype).eps)


def test_a_group_takes_any_pivots():
    pivots = np.int32([[2, 0, 1], [0, 1, 2], [7, -1, 0]] * 6)
    factors, b = definite(18, 3), normal(18, 3, 2, dtype=float)
    alone = [lu_solve(system, x) for *system, x in zip(factors, pivots, b, strict=True)]
    assert_same(lu_solve((factors, pivots), b), np.array(alone))


@pytest.mark.parametrize("n", [300, 520, 1030])
def test_panels_and_blocks_give_lapacks_pivots_and_notice_a_late_failure(n):
    a = normal(n, n, dtype=float)
    assert_close(lu_factor(a), scipy.linalg.lu_factor(a), 1e-11)
    assert_close(a @ linalg.solve(a, a[0]), a[0], 1e-11)
    a = definite(n)
    a[200], a[:, 200] = 0, 0
    assert_same([linalg.cholesky(a), linalg.inv(a)], [np.full_like(a, np.nan)] * 2)


@pytest.mark.parametrize("shape", [(150, 150), (400, 70), (70, 400), (300, 2), (1, 300)])
def test_workspaces_suffice_for_each_of_lapacks_paths(shape, capfd):
    a = normal(*shape, dtype=float)
    for full in (False, True):
        u, values, vh = linalg.svd(a, full)
        assert_close((u[:, : len(values)] * values) @ vh[: len(values)], a, 1e-13)
        mode = "complete" if full else "reduced"
        assert_close(linalg.qr(a, mode), tuple(np.linalg.qr(a, mode)), 1e-12)
    assert_close(linalg.svdvals(a), np.linalg.svdvals(a), 1e-13)
    assert_close(linalg.eigh(a @ a.T)[0], np.linalg.eigvalsh(a @ a.T), 1e-13)
    assert capfd.readouterr() == ("", "")


def test_a_long_decomposition_may_use_the_librarys_threads(monkeypatch):
    monkeypatch.setattr(orthogonal, "_LONG_WORK", 0)
    a = normal(17, 11, dtype=float)
    assert_close(linalg.svdvals(a), np.linalg.svdvals(a), 1e-14)


def test_the_width_of_integers_comes_from_the_signature():
    spellings = ["int", "int64_t", "npy_int64", "long long"]
    assert [integer_of(f"void ({x} *, double *)").itemsize for x in spellings] == [4, 8, 8, 8]
    with pytest.raises(RuntimeError, match="integers of 32 or 64 bits"):
        integer_of("void (short *, double *)")


THREADS = """
import ctypes, hashlib, os, threading
import numpy as np
from scipy.linalg import cython_lapack
import tracer
from tracer.numpy import linalg

setting = getattr(ctypes.CDLL(cython_lapack.__file__), "scipy_openblas_get_num_threads", int)
before = setting()
generator = np.random.default_rng(0)
large, many = generator.standard_normal((1030, 1030)), generator.standard_normal((200, 12, 12))
compiled = tracer.jit(lambda a, b: (linalg.inv(a), linalg.cholesky(a @ a.T), linalg.svdvals(b)))
digests = set()

def work():
    for _ in range(3):
        results = b"".join(np.asarray(x).tobytes() for x in compiled(large, many))
        digests.add(hashlib.sha256(results).hexdigest())

work()
threads = [threading.Thread(target=work) for _ in range(3)]
for thread in threads:
    thread.start()
if (child := os.fork()) == 0:
    os._exit(setting() != before)
for thread in threads:
    thread.join()
assert os.waitpid(child, 0)[1] == 0 and setting() == before
(digest,) = digests
print(digest)
"""


def test_threads_change_no_bits_and_leave_scipys_setting_as_it_was():
    outputs = {run_python(THREADS, TRACER_NUM_THREADS=n, OPENBLAS_NUM_THREADS="2") for n in "13"}
    assert len(outputs) == 1
