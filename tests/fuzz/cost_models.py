"""Random cost models, under which small arrays get the rewrites and schedules of large ones."""

import dataclasses

from tracer.backends.lowering import bufferise as inlining
from tracer.backends.passes import coalesce_copies as coalesce
from tracer.passes import deviations, indexing, reassociation, transposed_convolution
from tracer.passes import sparse_updates as sparse

_COMMON_LIMITS = [
    (coalesce, "_SMALLEST_RESULT", [0, 2**15]),
    (inlining, "_SMALLEST_INLINED_JOIN", [0, 4096]),
    (inlining, "_MOST_BORDER", [1.25, 4]),
    (inlining, "_SMALLEST_GRID", [0, 2**15]),
    (indexing, "_MANY_STARTS", [2, 4096]),
    (indexing, "_SPARSE", [2, 256]),
    (indexing, "_SMALL", [0, 64]),
    (inlining, "_WORTH_RECOMPUTING", [0, 4, 40]),
    (sparse, "_COST_OF_SLOT", [0, 16]),
    (reassociation, "_FEWEST_CHECKED", [0, 4096]),
    (deviations, "_SMALLEST", [0, 0, 2**16]),
    (transposed_convolution, "_LEAST_DEPTH", [0, 8]),
    (transposed_convolution, "_MOST_WASTE", [0, 1.2, 100]),
]


def random_model(model, chance):
    """A copy of `model` in which about half of the numbers have other positive values."""

    def other(value):
        scaled = value * 2 ** chance.choice(
            [-30, -30, chance.uniform(-12, 0), chance.uniform(0, 6)]
        )
        return max(1, round(scaled)) if isinstance(value, int) else scaled

    values = dataclasses.asdict(model).items()
    return dataclasses.replace(model, **{k: other(v) for k, v in values if chance.random() < 0.5})


def choose_limits(patch, chance, limits):
    for module, name, values in limits + _COMMON_LIMITS:
        patch.setattr(module, name, chance.choice(values), raising=False)
