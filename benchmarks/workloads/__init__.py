"""What is timed. A workload makes a program from an adaptor, a random generator and a size.

The data is random, in the shapes of the real thing, so that nothing is downloaded.
"""

from . import fresh1, fresh2, fresh3, general, kernels, loops, tutorials

TUNED_GROUPS = {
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
        loops.ode_grad,
        loops.gru,
    ],
    "more": [general.residual_block, general.depthwise_block, loops.embedding, loops.update_loop],
}

# Written with no thought for the compiler, each has one size and is timed on the CPU alone.
FRESH_GROUPS = {"fresh1": fresh1.ALL, "fresh2": fresh2.ALL, "fresh3": fresh3.ALL}

GROUPS = TUNED_GROUPS | FRESH_GROUPS

FRESH = {workload.name: workload for group in FRESH_GROUPS.values() for workload in group}

WORKLOADS = {workload.name: workload for group in GROUPS.values() for workload in group}

EVERYTHING = WORKLOADS | {workload.name: workload for workload in kernels.ALL}


def listing(groups: dict[str, list]) -> str:
    return "\n".join(
        f"{name}: {' '.join(workload.name for workload in group)}" for name, group in groups.items()
    )


def select(names: list[str], among: dict[str, list] = GROUPS) -> dict[str, list[str]]:
    """The workloads that are named, or whose group is, by group. No names means all."""
    wanted = set(names or among)
    if unknown := wanted - {*among, *(x.name for group in among.values() for x in group)}:
        raise ValueError(f"no workload or group is called {min(unknown)}; --help lists them")
    groups = {
        name: [workload.name for workload in group if {name, workload.name} & wanted]
        for name, group in among.items()
    }
    return {name: workloads for name, workloads in groups.items() if workloads}
