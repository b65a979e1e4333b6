"""What is timed. A workload makes a program from a framework's adaptor and a random generator.

The data is random, in the shapes of the real thing, so that nothing is downloaded.
"""

from . import general, loops, tutorials

GROUPS = {
    "tutorials": [
        tutorials.linreg,
        tutorials.cosine_net,
        tutorials.logreg,
        tutorials.autoencoder,
        tutorials.mnist_mlp,
        tutorials.softmax_regression,
    ],
    "general": [
        general.elementwise,
        general.layernorm_grad,
        general.matmul,
        general.per_example_grads,
        general.nbody_grad,
        general.transformer,
    ],
    "loops": [loops.ode_grad, loops.gru, loops.embedding, loops.update_loop],
}

WORKLOADS = {workload.__name__: workload for group in GROUPS.values() for workload in group}
