"""Rows for padding, and for arranging, inserting and deleting elements."""

import numpy as np

from tests.operations import REFERENCE, SUMS, each, position, row

MATRIX = (((3, 4),),)
SOME = {"kinds": "f", "least": 1}


def images(xp, x):
    modes = ("edge", "reflect", "symmetric", "wrap")
    return [xp.pad(x, ((1, 0), (2, 9)), mode) for mode in modes]


def computed_borders(xp, x):
    return (
        xp.pad(x, (2, 1), "linear_ramp", end_values=(1, -2)),
        xp.pad(x, 1, "maximum", stat_length=2),
        xp.pad(x, (0, 1), "mean"),
        xp.pad(x, 1, "symmetric", reflect_type="odd"),
    )


def arrangements(xp, x):
    turned = [xp.rot90(x, k) for k in (1, 2, -1)]
    return *turned, xp.rollaxis(xp.atleast_3d(x), 2), xp.dstack([x, x]), xp.resize(x, (2, 7))


def blocks(xp, x):
    return xp.block([[x, x], [x[0], x[-1]]]), xp.r_[x[0], 7, x[-1]], xp.c_[x, x[:, 0]]


def splits(xp, x):
    return xp.hsplit(x, [1]), xp.vsplit(x, [2]), xp.dsplit(x[None], 1)


def edits(xp, x):
    return (
        xp.delete(x, slice(None, None, 2)),
        xp.delete(x, -1, 1),
        xp.insert(x, 1, x[0], 0),
        xp.insert(x, [1, 0, 1], x[0, 0], 1),
        xp.repeat(x, np.arange(len(x)) % 3, 0),
    )


def traced_edits(xp, x):
    counts = (x[0] > 0) + 1
    options = {} if xp is REFERENCE else {"total_repeat_length": len(counts)}
    return (
        xp.roll(x, position(x, 9) - 4, 1),
        xp.delete(x, position(x, len(x)), 0),
        xp.repeat(x, counts, 1, **options)[:, : len(counts)],
    )


def applied(xp, x):
    return (
        xp.apply_along_axis(lambda line: xp.outer(line, line[:2]), 1, x),
        xp.apply_over_axes(xp.max, x, (0, -1)),
    )


def windows(xp, x):
    view = xp.lib.stride_tricks.sliding_window_view
    return view(x, (2, 3)), view(x, (2, 2), (-1, 1))


row("pad-images", images, MATRIX, **SOME)
row("pad-computed", computed_borders, MATRIX, special=False, **SOME, **SUMS)
row("rot90", arrangements, MATRIX, kinds="f")
row("block", blocks, MATRIX, **SOME)
row("hsplit", splits, MATRIX, kinds="f")
row("insert", edits, MATRIX, **SOME)
row("roll-traced", traced_edits, MATRIX, **SOME)
row("apply_along_axis", applied, (((2, 3, 4),),), signed_zeros=False, **SOME)
row("sliding_window_view", windows, MATRIX, kinds="f", least=3)
each("trim_zeros", ((),), np.array([0.0, 1.0, 0.0, 2.0, 0.0]), kinds="f")
