"""Rows for reading and updating at traced indices."""

import functools

import numpy as np

from tests.operations import (
    SUMS,
    TABLES,
    places,
    position,
    row,
)


def update(xp, x, y, name, key):
    key = key(y, len(x))
    return getattr(xp.at(x)[key], name)(xp.asarray(y)[key])


KEYS = {
    "repeats": lambda y, size: places(y[0], size),
    "one": lambda y, size: (position(y, size), slice(1, None)),
    "pairs": lambda y, size: (places(y[:, :1], size), places(y[0], y.shape[1])),
    "distinct": lambda y, size: (slice(None, None, -2), [0]),
}
for label, key in KEYS.items():
    row(f"get-{label}", lambda xp, x, y, key=key: xp.asarray(x)[key(y, len(x))], TABLES)
    for name in ("set", "add", "min", "max"):
        function = functools.partial(update, name=name, key=key)
        row(f"at-{name}-{label}", function, TABLES, **SUMS)
    function = functools.partial(update, name="multiply", key=key)
    row(f"at-multiply-{label}", function, TABLES, domain=(-1.3, 1.3), **SUMS)
row("at-subtract", functools.partial(update, name="subtract", key=KEYS["one"]), TABLES, kinds="iuf")
row("at-mask", lambda xp, x, y: xp.at(x)[y > 0].set(1), TABLES)
row("take", lambda xp, x, y: xp.take(x, places(y, x.shape[1]), 1), TABLES)
for mode in ("clip", "wrap"):
    row(f"take-{mode}", lambda xp, x, y, mode=mode: xp.take(x, places(y, 99), mode=mode), TABLES)
row("take_along_axis", lambda xp, x, y: xp.take_along_axis(x, places(y, len(x)), 0), TABLES)
for name in ("sum", "prod", "max", "min"):
    row(
        f"segment_{name}",
        lambda xp, x, y, name=name: getattr(xp.ops, f"segment_{name}")(
            x, xp.concatenate([np.arange(2), places(y[2:, 0], 1) + 1]), 2
        ),
        TABLES[:2],
        kinds="iuf",
        **SUMS,
    )
row(
    "dynamic_slice",
    lambda xp, x, y: (
        xp.lax.dynamic_slice(x, (position(y, 3), -3), (2, 2)),
        xp.lax.dynamic_slice_in_dim(x, position(y, 2), 2, 1),
        xp.lax.dynamic_index_in_dim(x, position(y, 3), keepdims=False),
    ),
    TABLES[:2],
    least=4,
)
row(
    "dynamic_update_slice",
    lambda xp, x, y: (
        xp.lax.dynamic_update_slice(x, y[:2, :2], (position(y, 3), -3)),
        xp.lax.dynamic_update_slice_in_dim(x, y[:, :2], position(y, 2), 1),
        xp.lax.dynamic_update_index_in_dim(x, y[0], position(y, 3), 0),
    ),
    TABLES[:2],
    least=4,
)
