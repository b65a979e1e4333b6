"""What is timed. A workload makes a program from an adaptor, a random generator and a size.

The data is random, in the shapes of the real thing, so that nothing is downloaded.
"""

from . import general, kernels, loops, tutorials

GROUPS = {
    "tutorials": [
        tutorials.linreg,
        tutorials.cosine_net,
        tutorials.logreg,
        tutorials.autoencoder,
        tutorials.mnist_mlp,
        tutorials.softmax_regression,
        tutorials.mnist_cnn,
    ],
    "general": [
        general.elementwise,
        general.layernorm_grad,
        general.matmul,
        general.per_example_grads,
        general.nbody_grad,
        general.transformer,
        general.residual_block,
        general.depthwise_block,
    ],
    "loops": [loops.ode_grad, loops.gru, loops.embedding, loops.update_loop],
}

WORKLOADS = {workload.name: workload for group in GROUPS.values() for workload in group}

EVERYTHING = WORKLOADS | {workload.name: workload for workload in kernels.ALL}

LISTING = "\n".join(
    f"{name}: {' '.join(workload.name for workload in group)}" for name, group in GROUPS.items()
)


def select(names: list[str]) -> dict[str, list[str]]:
    """The workloads that are named, or whose group is, by group. No names means all."""
    wanted = set(names or GROUPS)
    if unknown := wanted - {*GROUPS, *WORKLOADS}:
        raise ValueError(f"no workload or group is called {min(unknown)}; --help lists them")
    groups = {
        name: [workload.name for workload in group if {name, workload.name} & wanted]
        for name, group in GROUPS.items()
    }
    return {name: workloads for name, workloads in groups.items() if workloads}
