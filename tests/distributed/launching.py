"""Starting real ranks on this machine, with the `mpiexec` of the `mpich` wheel.

TRACER_TEST_MPIEXEC gives another command, to try another MPI.
"""

import importlib.util
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
_MPIEXEC = Path(sys.executable).with_name("mpiexec")
_HERE_ONLY = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
# Ranks talk through shared memory, and sleep while they wait, since they may outnumber the cores.
_SETTINGS = {"UCX_TLS": "self,sm", "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "OPENBLAS_NUM_THREADS": "1"}
# A shell starts a job in the background with SIGINT ignored, and Python then leaves it so.
_HEEDS_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"


def mpiexec():
    if command := os.environ.get("TRACER_TEST_MPIEXEC"):
        return shlex.split(command)
    if not (_MPIEXEC.exists() and importlib.util.find_spec("mpi4py")):
        problem = "needs mpi4py and the `mpich` wheel, which the `test` extra has"
        if os.environ.get("TRACER_TEST_REQUIRE_MPI") == "1":
            pytest.fail(f"ranks must be started here, but that {problem}", pytrace=False)
        pytest.skip(problem)
    return [str(_MPIEXEC), *_HERE_ONLY]


def launch(ranks, script, **environment):
    """The job's status and all of its output. The time limit only turns a hang into a failure."""
    with subprocess.Popen(
        [*mpiexec(), "-n", str(ranks), sys.executable, "-c", _HEEDS_CTRL_C + script],
        env=os.environ | _SETTINGS | environment,
        cwd=ROOT,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            output, _ = job.communicate(timeout=240)
        except subprocess.TimeoutExpired:
            job.terminate()  # It ends its ranks, which it could not do if it were killed.
            pytest.fail(f"The job hung:\n{job.communicate(timeout=30)[0]}", pytrace=False)
    return job.returncode, output


def run_checks(ranks, *modules, **environment):
    """Have each rank call every `check_` function of these modules, in one launch."""
    script = f"""
from importlib import import_module
from tracer import distributed
for module in {modules}:
    for name, check in vars(import_module("tests.distributed." + module)).items():
        if name.startswith("check_"):
            check()
            distributed.barrier()
print("passed", flush=True)
"""
    status, output = launch(ranks, script, **environment)
    assert (status, output.count("passed")) == (0, ranks), output
