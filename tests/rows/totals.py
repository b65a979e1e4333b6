"""Rows for reductions, products and normalisers."""

import numpy as np

from tests.operations import (
    ANY_RANK,
    BATCHES,
    CUBES,
    DOTS,
    EMPTY_CUBES,
    MATRICES,
    PAIRS,
    SUMS,
    VECTOR_PAIRS,
    VECTORS,
    each,
    row,
)

# Reductions
for label, axis in {"first": 0, "middle": 1, "last": -1, "outer": (2, 0)}.items():
    each("sum", EMPTY_CUBES, axis, label=label, **SUMS)
    each("max", CUBES, axis, label=label, signed_zeros=False)
for label, axis in {"first": 0, "last": -1}.items():
    kept = {"keepdims": True}
    each("prod", EMPTY_CUBES, axis, label=label, domain=(0.7, 1.3), **SUMS)
    each("mean var", CUBES, axis, label=label, keywords=kept, **SUMS)
    each("min argmax argmin", CUBES, axis, label=label, keywords=kept, signed_zeros=False)
    each("any all", EMPTY_CUBES, axis, label=label)
each("sum mean", ANY_RANK, axis="several", **SUMS)
each("prod", CUBES[:1], axis="several", domain=(0.7, 1.3), **SUMS)
each("var std", CUBES[:1], axis="several", kinds="f", label="any-axes", **SUMS)
each("any all count_nonzero", ANY_RANK, axis="several")
each("max min", (*CUBES, ((),)), axis="several", signed_zeros=False)
each("argmax argmin", (*CUBES, ((),)), axis="one")
each("std", CUBES[:2], keywords={"axis": 1, "ddof": 1}, **SUMS)
each("linalg.norm", CUBES, axis="one", **SUMS)
for order in (0, 1, 3, np.inf, -np.inf):
    each("linalg.norm", CUBES[:2], order, -1, label=str(order), kinds="f", **SUMS)
row("sum-where", lambda xp, x: xp.sum(x, 1, where=x > 0, initial=1), CUBES, **SUMS)
row("mean-where", lambda xp, x: xp.mean(x, (0, 1), where=x > -2), CUBES[:2], **SUMS)
row("min-where", lambda xp, x: xp.min(x, 1, where=x > 0, initial=2), EMPTY_CUBES, kinds="iuf")

# Products
each("matmul dot", DOTS, **SUMS)
each("matmul dot", BATCHES, label="batches", **SUMS)
each("dot", (((), (3,)), ((2, 3), ())), label="scalar", signed_zeros=False)
each("inner vdot", PAIRS, **SUMS)
each("outer", VECTOR_PAIRS, signed_zeros=False)
each("tensordot", (((3, 4, 5), (4, 5, 17)), ((2, 3), (2, 3))), **SUMS)
each("tensordot", (((3, 4, 5), (5, 17, 3)),), ([0, 2], [2, 0]), label="axes", **SUMS)
row("matmul-transposed", lambda xp, a, b: (a.T @ b, a @ b.T), PAIRS, **SUMS)

# Normalisers
each("nn.softmax nn.log_softmax", VECTORS, axis="several", kinds="f", special=False, **SUMS)
for label, axis in {"first": 0, "last": -1}.items():
    each(
        "nn.softmax nn.log_softmax",
        EMPTY_CUBES,
        axis,
        label=label,
        kinds="f",
        special=False,
        **SUMS,
    )
    each("nn.logsumexp", EMPTY_CUBES, axis, label=label, kinds="f", **SUMS)
    each("nn.one_hot", MATRICES, 10, label=label, keywords={"axis": axis}, kinds="iu")
