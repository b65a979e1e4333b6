from tests.processes import run_python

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

def interrupting(loop):
    def function(x):
        tracer.debug.callback(lambda: signal.setitimer(signal.ITIMER_REAL, 0.02))
        return loop(x)
    return tracer.jit(function, donate_argnums=0)

signal.signal(signal.SIGALRM, signal.default_int_handler)
x = tnp.arange(4096.0) + 0
for loop in (updating, tracer.vmap(for_ever), one_long_sum):
    try:
        interrupting(loop)(x)
    except KeyboardInterrupt:
        print(x.tolist() == list(range(4096)))
print(tracer.jit(lambda x: tnp.exp(x[:, None] * tnp.zeros(256)).sum())(x) == 2**20)
"""


def test_ctrl_c_stops_loops_and_workers_and_spares_donated_arguments():
    assert run_python(SCRIPT, TRACER_NUM_THREADS="3").split() == ["True"] * 4
