"""Rows for convolutions and pooling. tests/lax/test_convolution.py draws their options."""

import numpy as np

from tests.operations import SUMS, each, row

NHWC = ("NHWC", "HWIO", "NHWC")


def convolutions(xp, x, w):
    conv = xp.lax.conv_general_dilated
    return (
        conv(x, w, (2, 1), ((1, 4), (0, 0)), dimension_numbers=NHWC),
        conv(x, w[:, :, :1], (1, 1), ((1, 1), (1, 0)), (1, 2), (2, 1), NHWC, 2),
    )


def pools(xp, x):
    lax = xp.lax
    return (
        lax.reduce_window(x, -np.inf, lax.max, (3, 2), (2, 2), ((1, 1), (0, 0))),
        lax.reduce_window(x, 0.5, lax.add, (2, 2), (1, 3), ((0, 1), (1, 0)), (2, 1), (1, 2)),
    )


IMAGES = (((2, 4, 3, 2), (3, 2, 2, 4)),)
row("lax.conv_general_dilated", convolutions, IMAGES, kinds="f", least=None, special=False, **SUMS)
each(
    "lax.conv_transpose",
    IMAGES,
    (2, 2),
    ((1, 2), (1, 1)),
    kinds="f",
    least=None,
    special=False,
    **SUMS,
)
row("lax.reduce_window", pools, (((5, 17),),), kinds="f", least=4, **SUMS)
