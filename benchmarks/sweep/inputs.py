"""The arrays that functions are timed on. An entry takes one by naming a parameter after it."""

import zlib

import numpy as np

SMALL, LARGE = range(2)

_VECTOR = (16,), (2**20,)
_MATRIX = (4, 4), (1024, 1024)
_FACTORED = (4, 4), (512, 512)
_BATCH = (2, 3, 3), (20_000, 4, 4)
_EVEN = [1 / 3] * 3


def _normal(rng, shape):
    return rng.standard_normal(shape)


def _between(low, high):
    return lambda rng, shape: rng.uniform(low, high, shape)


def _below(bound):
    return lambda rng, shape: rng.integers(0, bound or shape[0], shape)


def kinds_in(labels):
    """How many distinct values the input `labels` has."""
    return min(labels.size // 3, 1000)


def _labels(rng, shape):
    everywhere = np.arange(*shape)
    return rng.permutation(everywhere % kinds_in(everywhere))


def _half_true(rng, shape):
    return rng.permutation(np.arange(*shape) % 2 == 0)


def _with_gaps(rng, shape):
    return np.where(rng.random(shape) < 0.05, np.nan, rng.standard_normal(shape))


def _near_identity(rng, shape):
    """Well conditioned, and with a determinant that is in range."""
    return np.eye(shape[-1]) + 0.2 * rng.standard_normal(shape) / np.sqrt(shape[-1])


def _definite(rng, shape):
    root = _near_identity(rng, shape)
    return root @ root.mT


INPUTS = {
    **dict.fromkeys(["x", "y", "z"], (_VECTOR, _normal)),
    **dict.fromkeys(["p", "q"], (_VECTOR, _between(0.01, 0.99))),
    **dict.fromkeys(["u", "v"], (_VECTOR, _between(1.01, 10))),
    **dict.fromkeys(["m", "n"], (_VECTOR, _below(20))),
    **dict.fromkeys(["mask", "other_mask"], (_VECTOR, _half_true)),
    **dict.fromkeys(["labels", "other_labels"], (_VECTOR, _labels)),
    **dict.fromkeys(["a", "b"], (_MATRIX, _normal)),
    **dict.fromkeys(["row", "column"], (((4,), (1024,)), _normal)),
    **dict.fromkeys(["points", "other_points"], (((4, 3), (400_000, 3)), _normal)),
    **dict.fromkeys(["block", "other_block"], (((2, 2), (32, 32)), _normal)),
    "indices": (_VECTOR, _below(None)),
    "last_true": (_VECTOR, lambda rng, shape: np.arange(*shape)[::-1] == 0),
    "last_false": (_VECTOR, lambda rng, shape: np.arange(*shape)[::-1] != 0),
    "places": (_MATRIX, _below(None)),
    "gaps": (_MATRIX, _with_gaps),
    "factors": (_MATRIX, _between(0.99, 1.01)),
    "few": (((3,), (16,)), _normal),
    "knots": (((5,), (1024,)), lambda rng, shape: np.sort(rng.standard_normal(shape))),
    "shares": (((4,), (300_000,)), lambda rng, shape: (1 + rng.multinomial(61, _EVEN, shape)) / 64),
    "even": (_VECTOR, lambda rng, shape: np.full(shape, 1 / shape[0])),
    "square": (_FACTORED, _near_identity),
    "definite": (_FACTORED, _definite),
    "tall": (((6, 3), (1000, 500)), _normal),
    "targets": (((6,), (1000,)), _normal),
    "sides": (((4, 2), (512, 64)), _normal),
    "squares": (_BATCH, _near_identity),
    "definites": (_BATCH, _definite),
    "right_sides": (_BATCH, _normal),
}


def make(name: str, size: int, dtype: str) -> np.ndarray:
    shapes, fill = INPUTS[name]
    values = fill(np.random.default_rng(zlib.crc32(name.encode())), shapes[size])
    return values.astype(dtype) if values.dtype.kind == "f" else values
