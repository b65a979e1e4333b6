"""What each of three ranks checks of the collectives. `own(r)` is the value of rank `r`."""

import os
import threading
from contextlib import contextmanager

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_allclose, assert_array_equal

import tracer
import tracer.numpy as tnp
from tests.distributed.expecting import raises
from tracer import lax, tree
from tracer.backends.runtime import thread_pool
from tracer.core.dtypes import SUPPORTED
from tracer.distributed import all_gather, all_mean, all_sum, barrier, broadcast, rank, size
from tracer.distributed.world import open_link

RANK, SIZE = rank(), size()
RANKS = range(SIZE)


def own(rank=RANK, shape=(2, 3), dtype=np.float64):
    return np.random.default_rng(rank).uniform(0, 9, shape).astype(dtype)


def everyones(**options):
    return np.stack([own(rank, **options) for rank in RANKS])


def eager_and_compiled(function):
    return function, tracer.jit(function)


def mixed(rank):
    """Some of its messages ride with the fingerprints, and some go apart."""
    small = {dtype.name: own(rank, dtype=dtype) for dtype in SUPPORTED}
    large = own(rank, (70, 99), np.float32).T, own(rank, (12_000,), np.int16)
    return small, large, np.zeros((0, 2)), rank + 0.5


def each_kind(x):
    return all_sum(x), all_gather(x), broadcast(x, SIZE - 1)


def assert_each_kind(found, values):
    stacks = tree.map(lambda *parts: np.stack(parts), *values)
    sums = tree.map(lambda x: x.sum(0, np.int64 if x.dtype == bool else x.dtype), stacks)
    for x, y in zip(tree.leaves(found), tree.leaves((sums, stacks, values[-1])), strict=True):
        assert (x.shape, x.dtype) == (np.shape(y), np.asarray(y).dtype)
        assert_allclose(x, y, 1e-6)


def check_values():
    assert (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size) == (RANK, SIZE)
    for function in eager_and_compiled(each_kind):
        found = function(mixed(RANK))
        assert_each_kind(found, [mixed(rank) for rank in RANKS])
        assert found[0][-1].weak
    assert all_mean(RANK) == (SIZE - 1) / 2
    assert all_mean(np.float32(1)).dtype == np.float32


def check_narrow_integers_wrap_around():
    limits = [np.iinfo(name) for name in ("int8", "uint8", "int16", "uint16")]
    # The short message rides with the fingerprints, and the long one goes apart.
    for count in 100, 10_000:
        terms = [np.resize(np.array([x.max, x.min, 1], x.dtype), count) for x in limits]
        for total in eager_and_compiled(all_sum):
            for found, term in zip(total(terms), terms, strict=True):
                assert_array_equal(found, term * SIZE, strict=True)
    with raises(tracer.ShapeError, "rank 1: `x: int16`"):
        all_sum(own(dtype=np.int16 if RANK == 1 else np.int8))


def check_eager_and_compiled_calls_meet():
    function = tracer.jit(each_kind) if RANK else each_kind
    assert_each_kind(function(mixed(RANK)), [mixed(rank) for rank in RANKS])


@contextmanager
def pieces_of(nbytes):
    usual = open_link().get("most_bytes")
    open_link().set(most_bytes=nbytes)
    yield
    open_link().set(most_bytes=usual)


def check_a_message_that_mpi_cannot_count_is_cut_up():
    with pieces_of(8000):
        for function in eager_and_compiled(each_kind):
            assert_each_kind(function(mixed(RANK)), [mixed(rank) for rank in RANKS])


def check_order_is_kept_and_unused_results_are_sent():
    def program(x):
        def step(total, row):
            barrier()
            all_sum(x)
            return total + lax.cond(row[0] > 0, all_sum, broadcast, row), None

        late = tnp.sin(x @ x.T)
        first, second = broadcast(late), broadcast(x[:, :2], 1)
        return second, first, lax.scan(step, x[0], x)[0]

    with tracer.disable_jit(RANK == 0):
        second, first, total = tracer.jit(program)(own())
    assert_allclose(first, np.sin(own(0) @ own(0).T))
    assert_array_equal(second, own(1)[:, :2])
    assert_allclose(total, own()[0] + everyones().sum((0, 1)))


def coupled(x, total, gather, first):
    """A program whose ranks all bear on each other, through every kind of control flow."""

    def step(carry, row):
        return tnp.sin(total(carry * row) / 9) + total(x[0]), first(row) * carry

    def is_short(y):
        return total(y.sum()) < 40

    carry, rows = lax.scan(step, x[1], x)
    y = lax.cond(first(x[0, 0]) > 0, lambda y: y * gather(y)[1], tnp.cos, tnp.cos(carry))
    y = tracer.checkpoint(lambda y: tnp.sin(first(y) * total(y)))(y + rows.sum(0) / 99)
    y = lax.while_loop(is_short, lambda y: y + 1 + tnp.sin(total(y) / 50), y)
    return (y * x).sum()


def on_this_rank(x):
    return coupled(x, all_sum, all_gather, broadcast)


def slopes_by_differences(function, step=1e-6):
    """Of the sum of all ranks' results, by each element of this rank's input."""
    slopes = np.zeros_like(own())
    for mover, *place in np.ndindex(everyones().shape):
        move = np.zeros_like(slopes)
        move[*place] = step * (mover == RANK)
        slope = all_sum(function(own() + move) - function(own() - move)) / (2 * step)
        slopes[*place] += slope * (mover == RANK)
    return slopes


def check_derivatives():
    expected = slopes_by_differences(tracer.jit(on_this_rank))
    assert_allclose(tracer.jit(tracer.grad(on_this_rank))(own()), expected, 1e-5, 1e-6)
    tangent = tracer.jit(lambda x: tracer.jvp(on_this_rank, (x,), (x,))[1])(own())
    assert_allclose(all_sum(tangent), all_sum((expected * own()).sum()), 1e-5)

    def cubed(x):
        return (all_mean({"x": x, "count": 1})["x"] ** 3).sum()

    mean = everyones().mean(0)
    assert_allclose(tracer.grad(cubed)(own()), 3 * mean**2)
    assert_allclose(tracer.grad(lambda x: tracer.grad(cubed)(x).sum())(own()), 6 * mean)


def check_what_the_root_ignores_has_no_gradient():
    slope = tracer.grad(lambda x: broadcast(tnp.sqrt(x)))(-1.0 if RANK else 4.0)
    assert slope == (0 if RANK else SIZE / 4)


def check_python_may_branch_on_a_result_under_grad():
    assert tracer.grad(lambda x: 2 * x if all_sum(x) > 0 else x)(RANK - 0.5) == 2


def check_batching():
    def lane(x, shared):
        # The ranks' lanes take different branches, in which they meet all the same.
        either = lax.cond(x[0] > 4, all_sum, lambda y: -all_sum(y), x)
        return all_gather((x, shared)), either

    batched = tracer.vmap(lane, (0, None), ((0, None), 0))
    (lanes, shared), either = tracer.jit(batched)(own(), RANK)
    assert_array_equal(lanes, everyones().swapaxes(0, 1))
    assert_array_equal(shared, RANKS)
    assert_allclose(either, np.where(own()[:, :1] > 4, 1, -1) * everyones().sum(0))


def check_disagreement_is_an_error_on_every_rank():
    odd = RANK == 1
    for total in eager_and_compiled(all_sum):
        message = r"ranks 0, 2: `x\['w'\]` as f64\[2,3\]\n  rank 1: `x\['w'\]` as f64\[3,2\]"
        with raises(tracer.ShapeError, message):
            total({"a": 1, "w": own().T if odd else own()})
        with raises(tracer.ShapeError, r"rank 1: `x` as f64\[90000\]"):
            total(np.ones(90_000 if odd else 1))
    with raises(tracer.ShapeError, r"rank 1: `x` as i64\[2,3\]"):
        all_sum(own(dtype=np.int64 if odd else np.float64))
    with raises(tracer.ShapeError, "rank 1: nothing more"):
        all_gather([1] if odd else [1, 2.0])
    for other in all_mean, all_gather, broadcast, lambda x: barrier():
        with raises(RuntimeError, "in the same order, but they called\n  ranks 0, 2: `all_sum`"):
            (other if odd else all_sum)(own())
    with raises(RuntimeError, "rank 2: `broadcast` from rank 2"):
        broadcast(1, RANK)
    with raises(RuntimeError, "rank 1: `barrier`"):
        barrier() if odd else tracer.grad(all_sum)(1.0)
    assert all_sum(1) == SIZE


def check_a_failed_call_keeps_donated_arrays():
    x = tnp.ones(5000 + RANK)
    with raises(tracer.ShapeError, "the same shapes"):
        tracer.jit(lambda x: x * all_sum(x[:RANK]).sum(), donate_argnums=0)(x)
    assert x.sum() == 5000 + RANK


def check_a_waiting_rank_lets_other_threads_run_but_not_call():
    total, results = tracer.jit(all_sum), []
    total(1)
    if RANK:
        MPI.COMM_WORLD.Barrier()
        results.append(total(1))
    else:
        waiter = threading.Thread(target=lambda: results.append(total(1)))
        waiter.start()
        while not open_link().get("state"):
            os.sched_yield()
        with raises(RuntimeError, "Two threads"):
            barrier()
        MPI.COMM_WORLD.Barrier()
        waiter.join()
    assert results == [SIZE]


def check_the_search_for_a_nan_sends_nothing():
    with tracer.debug_nans():
        function = tracer.jit(lambda x: tnp.log(all_sum(x) - 9 * RANK))
        if RANK:
            with raises(FloatingPointError, "`log` made a NaN"):
                function(1.0)
        else:
            assert function(1.0) > 0


def check_ranks_share_the_cores():
    assert 1 <= thread_pool.thread_count() <= max(1, os.cpu_count() // SIZE)
    x = own(shape=(300, 300))
    assert_allclose(tracer.jit(lambda x: x @ x)(x), x @ x)
