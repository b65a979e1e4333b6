"""Whole processes: threads, forks and exits in the midst of work, and a cache that they share."""

from tests.processes import run_python

START = """
import gc, os, signal, sys, threading, warnings
import numpy as np, tracer, tracer.numpy as tnp
from tracer import lax

warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads

def count(x):
    return tnp.exp(tnp.sort(x)[:, None] * tnp.zeros(256)).sum() / 256

def works(size):
    return tracer.jit(lambda x: count(x))(np.ones(size)) == size

def in_background(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread
"""


def test_threads_make_their_first_calls_together_and_exit_waits_for_a_compile():
    script = """
sys.setswitchinterval(1e-5)
results = []
for thread in [in_background(lambda n: results.append(works(n)), 2048 + n) for n in range(3)]:
    thread.join()
print(*results, gc.isenabled())

import llvmlite.binding as llvm
compiling, emit = threading.Event(), llvm.TargetMachine.emit_object

def emit_slowly(*arguments):
    compiling.set()
    threading.Event().wait(0.2)
    print(True, flush=True)
    return emit(*arguments)

llvm.TargetMachine.emit_object = emit_slowly
in_background(works, 100)
compiling.wait()
"""
    assert run_python(START + script, TRACER_NUM_THREADS="3").split() == ["True"] * 5


def test_an_earlier_exit_hook_may_wait_for_a_thread_that_compiles():
    hook = """
import atexit

@atexit.register
def finish():
    exiting.set()
    worker.join()
"""
    script = """
exiting = threading.Event()
worker = in_background(lambda: exiting.wait() and print(tracer.jit(tnp.negative)(1)))
"""
    assert run_python(hook + START + script) == "-1\n"


def test_forks_while_other_threads_are_inside_lapack():
    script = """
generator = np.random.default_rng(0)
stack, large = generator.random((500, 3, 3)), generator.random((600, 600))
jobs = [(tracer.jit(tnp.linalg.eigh), x) for x in (stack, stack, large)]
expected = [function(x)[0] for function, x in jobs]
is_over, agreements = threading.Event(), set()

def repeat(number):
    function, x = jobs[number]
    while not is_over.is_set():
        agreements.add(np.allclose(function(x)[0], expected[number]))

for numbers in (0, 1), (2,):  # The large matrix gets OpenBLAS's own threads.
    is_over.clear()
    threads = [in_background(repeat, number) for number in numbers]
    for _ in range(10):
        threading.Event().wait(0.01)
        if os.fork() == 0:
            signal.alarm(100)
            os._exit(not np.array_equal(jobs[0][0](stack)[0], expected[0]))
        assert os.wait()[1] == 0
    is_over.set()
    for thread in threads:
        thread.join()
print(*agreements)
"""
    assert run_python(START + script, TRACER_NUM_THREADS="2", OPENBLAS_NUM_THREADS="2") == "True\n"


def test_a_free_threaded_python_is_refused_on_every_way_into_native_code():
    script = """
sys.abiflags += "t"
for function in lambda x: tnp.linalg.solve(x, x), tnp.linalg.cholesky, tracer.jit(tnp.sin):
    try:
        function(np.eye(20))
    except RuntimeError as error:
        print("free-threaded" in str(error))
"""
    assert run_python(START + script).split() == ["True"] * 3


def test_forks_while_another_thread_imports_compiles_and_runs_and_then_an_exit():
    script = """
reached = threading.Semaphore(0)

def watch(frame, event, _):
    name = frame.f_globals["__name__"].rpartition(".")[2], frame.f_code.co_name
    if name in waiting:
        waiting.remove(name)
        reached.release()
        threading.Event().wait(0.05)

def for_ever(x):
    tracer.debug.callback(reached.release)
    return lax.while_loop(lambda x: x[0] > 0, lambda x: x + 0 * count(x), x)

def work():
    sys.settrace(watch)
    tracer.jit(for_ever)(np.ones(2048))

waiting = {("fuse", "<module>"), ("stages", "exprs")}
in_background(work)
for _ in range(3):
    reached.acquire()
    if os.fork() == 0:
        signal.alarm(200)
        os._exit(0 if works(2000) and gc.isenabled() else 1)
    print(os.wait()[1])
"""
    assert run_python(START + script, TRACER_NUM_THREADS="2").split() == ["0"] * 3


def test_a_second_process_compiles_nothing(tmp_path):
    settings = {"TRACER_CACHE_DIR": str(tmp_path), "TRACER_CACHE_MB": "", "TRACER_NUM_THREADS": "2"}
    script = "tracer.jit(lambda x, i: x[i])(np.ones(3), 1); print(works(2048))"
    without_compiler = """
import llvmlite.binding as llvm
llvm.parse_assembly = sys.modules["tracer.backends.cpu.pipeline"] = None
"""
    assert run_python(START + script, **settings) == "True\n"
    assert run_python(START + without_compiler + script, **settings) == "True\n"
