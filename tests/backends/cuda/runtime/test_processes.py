"""What needs a process of its own: a missing GPU, fork, Ctrl-C and exit."""

import pytest

from tests.processes import run_python

START = """
import os, signal, sys, threading, time
import numpy as np
import tracer
import tracer.numpy as tnp
from tracer import jit, lax

def report(function):
    try:
        print(function())
    except BaseException as error:
        print(type(error).__name__, error)
    sys.stdout.flush()
"""
USES = """
report(lambda: tracer.devices("gpu"))
report(lambda: tracer.device_put(1.0, "gpu"))
report(lambda: jit(tnp.sin, backend="gpu")(1.0))
"""


def run(script, **environment):
    """Anything on stderr, such as a warning from a finaliser, shows in the output."""
    return run_python(f"{START}os.dup2(1, 2)\n{script}", **environment)


def test_no_pycuda():
    output = run(f"sys.modules['pycuda'] = None\n{USES}")
    assert output.count("RuntimeError The GPU back end needs PyCUDA") == 3
    assert 'pip install "tracer-jit[gpu]"' in output


def test_no_driver(tmp_path):
    (tmp_path / "pycuda").mkdir()
    (tmp_path / "pycuda" / "__init__.py").touch()
    (tmp_path / "pycuda" / "driver.py").write_text("raise ImportError('libcuda.so.1: not found')")
    output = run(f"sys.path.insert(0, {str(tmp_path)!r})\n{USES}")
    assert output.count("RuntimeError The GPU back end needs NVIDIA's driver") == 3


@pytest.mark.gpu
def test_no_device():
    output = run(USES, CUDA_VISIBLE_DEVICES="")
    assert output.count("RuntimeError The GPU back end found no device") == 3


@pytest.mark.gpu
def test_an_old_card(standin):
    output = run(USES, STANDIN_CAPABILITY="7.0")
    assert output.count("needs compute capability 7.5 or later, but gpu:0") == 2


@pytest.mark.gpu
def test_a_forked_child_gets_errors_and_exits_cleanly():
    script = """
import warnings
warnings.simplefilter("ignore", DeprecationWarning)
double = jit(lambda x: x * 2)
x = double(double(tracer.device_put(np.ones(2), "gpu")))
if (child := os.fork()) == 0:
    for use in [lambda: double(x), lambda: np.asarray(x), lambda: x + 1, x.block_until_ready]:
        report(use)
    report(lambda: tracer.devices("gpu"))
    print(double(np.ones(2)))
    del x, double
    sys.exit()
print(os.waitpid(child, 0)[1], double(x))
"""
    output = run(script)
    assert output.count("RuntimeError The GPU cannot be used in this process") == 5
    assert output.endswith("[2. 2.]\n0 [8. 8.]\n")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "loop",
    [
        "lax.while_loop(lambda x: x[0] >= 0, lambda x: x + 1, x)",
        "lax.while_loop(lambda x: x.sum() >= 0, lambda x: x[::-1] + x.max() / 9999, x)",
    ],
)
@pytest.mark.parametrize("size", [2, 50000])
def test_ctrl_c_ends_a_loop_and_loses_nothing(loop, size):
    script = f"""
from tracer.backends.cuda.runtime.program import Program
def replay(self, graph, original=Program.replay):
    Program.replay = original
    original(self, graph)
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
Program.replay = replay

x = tracer.device_put(np.ones({size}), "gpu")
report(lambda: jit(lambda x: {loop}, donate_argnums=0)(x))
print(jit(lambda x, i: x[i] + lax.while_loop(lambda n: n < 5, lambda n: n + 1, i))(x, 1))
"""
    assert run(script) == "KeyboardInterrupt \n6.0\n"


def test_ctrl_c_ends_a_wait_for_values(standin):
    script = """
x = jit(lambda x: lax.fori_loop(0, 10**12, lambda _, x: tnp.sin(x), x), backend="gpu")(1.0)
for wait in (x.block_until_ready, x.item):
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    report(wait)
os._exit(0)
"""
    assert run(script) == "KeyboardInterrupt \n" * 2


@pytest.mark.gpu
def test_exit_is_silent_with_work_exports_and_a_thread_alive():
    script = """
import atexit
atexit.register(lambda: print(double(x)))
double = jit(lambda x: x * 2)
def work():
    while True:
        double(np.ones(2) + x)
        started.set()
started = threading.Event()
first = threading.Thread(target=lambda: globals().update(x=tracer.device_put(1.0, "gpu")))
first.start()
first.join()
threading.Thread(target=work, daemon=True).start()
started.wait()
capsule, cycle = double(x).__dlpack__(), [double(x)]
cycle.append(cycle)
"""
    assert run(script) == "2.0\n"


@pytest.mark.gpu
def test_an_earlier_exit_hook_may_wait_for_a_thread_that_uses_the_gpu():
    script = """
import atexit
atexit.register(lambda: (exiting.set(), worker.join()))
exiting, x = threading.Event(), tracer.device_put(1.0, "gpu")
worker = threading.Thread(target=lambda: exiting.wait() and print(x), daemon=True)
worker.start()
"""
    assert run(script) == "1.0\n"
