from tests.processes import run_python

PROGRAM = """
import hashlib
import numpy as np
import tracer
from tracer import nn

def loss(w, x):
    return nn.log_softmax(np.tanh(x @ w)).var() + (x * x).sum()

generator = np.random.default_rng(0)
w, x = (generator.standard_normal(shape, np.float32) for shape in [(97, 33), (20011, 97)])
results = tracer.jit(tracer.value_and_grad(loss, argnums=(0, 1)))(w, x)
leaves = map(np.asarray, tracer.tree.leaves(results))
print([hashlib.sha256(leaf.tobytes()).hexdigest() for leaf in leaves])
"""


def test_any_number_of_threads_gives_the_same_bits():
    outputs = {run_python(PROGRAM, TRACER_NUM_THREADS=count) for count in ("1", "2", "5")}
    assert len(outputs) == 1
    assert outputs.pop().count(",") == 2
