"""Random cost models, under which small arrays get the rewrites and schedules of large ones."""

import dataclasses

from tracer.backends.lowering import bufferise as inlining
from tracer.backends.passes import coalesce_copies as coalesce

_COMMON_LIMITS = [
    (coalesce, "_SMALLEST_RESULT", [0, 2**15]),
    (inlining, "_SMALLEST_INLINED_JOIN", [0, 4096]),
    (inlining, "_MOST_BORDER", [1.25, 4]),
    (inlining, "_SMALLEST_GRID", [0, 2**15]),
    (inlining, "_WORTH_RECOMPUTING", [0, 4, 40]),
]


def random_model(model, chance):
    """Return a copy of `model` in which half of the numbers or more have other positive values."""

    def other(value):
        scaled = value * 2 ** chance.choice(
            [-30, -30, chance.uniform(-12, 0), chance.uniform(0, 6)]
        )
        return max(1, round(scaled)) if isinstance(value, int) else scaled

    values = dataclasses.asdict(model)
    changes = {name: other(value) for name, value in values.items() if chance.random() < 0.5}
    if chance.random() < 0.5:  # Many rewrites need several thresholds to be low at once.
        changes |= {name: 1 for name in values if name.startswith("smallest_")}
    return dataclasses.replace(model, **changes)


def choose_limits(patch, chance, limits):
    for module, name, values in limits + _COMMON_LIMITS:
        patch.setattr(module, name, chance.choice(values), raising=False)
