import numpy as np
import pytest

import tracer.numpy as tnp
from tests.processes import run_python
from tracer.backends.codegen.host import current_target
from tracer.backends.cpu.codegen.program import ProgramWriter
from tracer.backends.cpu.pipeline import plan
from tracer.backends.runtime.executable import ENTRY
from tracer.core.graph import Type
from tracer.core.tracing import build_graph

SCRIPT = """
import signal
import tracer, tracer.numpy as tnp
from tracer import lax

def for_ever(x):
    return lax.scan(lambda carry, _: (tnp.sin(carry) + 1, None), x, None, length=10**15)[0]

def updating(x):
    return lax.while_loop(lambda x: x[0] >= 0, lambda x: x.at[1].add(1.0), x)

def one_long_sum(x):
    return x + tnp.sin(x[1] * tnp.arange(2 * 10**11)).sum() * tnp.exp(x[2])

def long_tiles(x):
    return x + tnp.sin(x[1] * tnp.arange(2**59)).max()

def many_routines(x):
    matrices = tnp.sin(x[1] * tnp.arange(4e6, dtype="f4") ** 2).reshape(-1, 200, 200)
    for _ in range(40):
        matrices = tnp.linalg.eigh(matrices)[1]
    return x + matrices.sum()

def overwriting(x):
    line = tnp.arange(3000)
    return x + tnp.sin((x[:, None] + line)[..., None] * line).max((1, 2))

def interrupting(loop):
    def function(x):
        tracer.debug.callback(lambda: signal.setitimer(signal.ITIMER_REAL, 0.02))
        return loop(x)
    return tracer.jit(function, donate_argnums=0)

signal.signal(signal.SIGALRM, signal.default_int_handler)
x = tnp.arange(4096.0) + 0
for loop in (updating, tracer.vmap(for_ever), one_long_sum, long_tiles, many_routines):
    try:
        interrupting(loop)(x)
    except KeyboardInterrupt:
        print(x.tolist() == list(range(4096)))
print(tracer.jit(lambda x: tnp.exp(x[:, None] * tnp.zeros(256)).sum())(x) == 2**20)

try:
    interrupting(overwriting)(x)
except KeyboardInterrupt:
    print(repr(x) == "Array(<donated>)")

# The caller's own chunk ends as soon as a worker has begun the other, which only Ctrl-C ends.
from tests.backends.runtime.programs import INT64, POINTER, Routine, executable, flat_call

def waiting(k, pointers, arena):
    task = Routine(k.module, "task", [POINTER, INT64, INT64])
    has_begun, _, thread = task.parameters
    with task.when(thread.equals(0)), task.forever():
        task.finish_if(task.atomic("load", has_begun).differs(0))
    task.atomic("store", has_begun, 1)
    with task.forever():
        task.finish_if(task.call("tracer_poll", result=INT64).differs(0))
    k.put(arena, 0, 0)
    k.call("tracer_parallel", k.symbol("task"), arena, 2)
    return k.call("tracer_poll", result=INT64)

call = flat_call(executable(waiting, is_long=True, arena_bytes=64))
try:
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    call()
except KeyboardInterrupt:
    print(True)
"""


def test_ctrl_c_stops_loops_and_workers_and_spares_donated_arguments():
    assert run_python(SCRIPT, TRACER_NUM_THREADS="3").split() == ["True"] * 8


def longest_wait(function, shapes, donated):
    """Count the instructions that a program may run without polling, leaving out libraries."""
    graph = build_graph(lambda *xs: [function(*xs)], [Type(x, np.dtype("f8")) for x in shapes])
    target = current_target()
    functions = ProgramWriter(plan(graph, donated, target), target).module.functions
    waits = [0]

    def walk(block):
        """Tell whether the block polls, and count its instructions after the last poll."""
        polls, count = False, 0
        for value in block:
            blocks, trips = value.blocks, 1
            if value.op == "loop" and value.operands[0].op == "constant":
                trips = value.operands[0].attribute
            names = [x.attribute for x in value.operands if value.op == "call" and x.op == "symbol"]
            parts = [*map(walk, [*blocks, *[functions[x].body for x in names if x in functions]])]
            if "tracer_poll" in names or any(inner for inner, _ in parts):
                polls, count = True, 0
            else:
                count += 1 + trips * sum(length for _, length in parts)
                waits.append(count)
        return polls, count

    walk(functions[ENTRY].body)
    return max(waits)


SQUARE = (8000, 8000)


@pytest.mark.parametrize(
    ("function", "shapes", "donated"),
    [
        (tnp.matmul, [SQUARE] * 2, ()),
        (lambda c, a: c + a @ a, [SQUARE] * 2, (0,)),
        (lambda x: tnp.exp(x[:, None] - x).sum(), [(10**6,)], ()),
    ],
)
def test_a_long_step_polls_often(function, shapes, donated):
    assert 10**5 < longest_wait(function, shapes, donated) < 5 * 10**8
