"""Random cost models, under which small arrays get the rewrites and schedules of large ones."""

import dataclasses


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
        changes |= {name: 1 for name in values if name.startswith(("smallest_", "fewest_jammed"))}
    return dataclasses.replace(model, **changes)
