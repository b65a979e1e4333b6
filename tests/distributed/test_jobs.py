"""Jobs of real ranks. A launch takes a second, so each makes many checks."""

import pytest

import tracer
from tests.distributed import mnist, training
from tests.distributed.launching import launch, run_checks


@pytest.mark.slow
def test_collectives_and_training(tmp_path):
    tracer.save(tmp_path / "expected", training.summary(training.fit()))
    run_checks(3, "collectives", "training", FOLDER=str(tmp_path), TRACER_NUM_THREADS="")


@pytest.mark.gpu
def test_on_a_gpu():
    run_checks(2, "on_gpu")


@pytest.mark.usefixtures("mnist_dir")
def test_the_mnist_network_gets_the_weights_of_one_process(tmp_path):
    tracer.save(tmp_path / "expected", mnist.trained())
    for ranks in 2, 3:
        run_checks(ranks, "mnist", EXPECTED=str(tmp_path / "expected"))


def test_ranks_fill_one_cache_whose_code_serves_the_next_job(tmp_path):
    script = """
import os, sys, numpy as np, tracer
from tracer.backends.runtime import disk_cache as disk
from tracer.distributed import all_sum
disk._compiler = disk._describe_compiler = lambda: "even if a source is being edited"
function = tracer.jit(lambda x: all_sum([x, 2 * x])[1].sum())
assert function(np.ones(99)) == 396
try:
    tracer.jit(all_sum)(np.ones(1 + tracer.distributed.rank()))
except tracer.ShapeError:
    os.write(1, f"compiled: {'tracer.backends.cpu.pipeline' in sys.modules}".encode())
"""
    for compiles in True, False:
        status, output = launch(2, script, TRACER_CACHE_DIR=str(tmp_path / "c"), TRACER_CACHE_MB="")
        assert (status, output.count(f"compiled: {compiles}")) == (0, 2), output


_FAILING = """
import os, sys
from tracer import distributed
def fail_here():
    {}
{}
if (os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]) == "1":
    fail_here()
else:
    distributed.barrier()
    print("went on")
"""
_JOINED = "distributed.init()"
_ENDED = "Rank 1 has ended, and so cannot take part in `barrier`"


@pytest.mark.parametrize(
    ("failure", "start", "expected"),
    [
        ("1 / 0", _JOINED, ["Rank 1 of 2 has failed", "in fail_here", "ZeroDivisionError"]),
        ("1 / 0", "", ["in fail_here", "ZeroDivisionError"]),
        ("sys.exit(3)", _JOINED, ["Rank 1 of 2 has failed", "in fail_here", "SystemExit: 3"]),
        ("sys.exit()", _JOINED, [_ENDED, "in fail_here"]),
        ("sys.modules['mpi4py.MPI'].Finalize()", _JOINED, [_ENDED]),
    ],
    ids=["exception", "before init", "failing exit", "early exit", "finalize"],
)
def test_one_rank_ends_the_job(failure, start, expected):
    status, output = launch(2, _FAILING.format(failure, start))
    assert status != 0
    assert "went on" not in output
    assert all(text in output for text in expected), output


def test_what_is_no_failure_and_who_may_not_call():
    script = """
import os, subprocess, sys, threading, mpi4py
mpi4py.rc.thread_level = "funneled"
from tests.distributed.expecting import raises
from tracer import distributed
from tracer.backends.runtime import thread_pool as pool
def refused(pattern):
    with raises(RuntimeError, pattern):
        distributed.barrier()
    os.write(1, b"refused")
distributed.init()
assert pool.thread_count() == 5
with raises(SystemExit):
    sys.exit(1)
thread = threading.Thread(target=refused, args=["only from the thread that started it"])
thread.start()
thread.join()
if distributed.rank() == 0:
    if os.fork() == 0:
        refused("forked from a rank")
        os._exit(0)
    os.wait()
    subprocess.check_call([sys.executable, "-c", "import tracer; tracer.distributed.barrier()"])
    sys.exit(0)
"""
    status, output = launch(2, script, TRACER_NUM_THREADS="5")
    assert (status, output.count("refused")) == (0, 3), output
