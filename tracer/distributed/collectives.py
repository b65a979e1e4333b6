"""The collectives, over pytrees. Every rank must call the same ones, in the same order."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from tracer import primitives as prim
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.dtypes import BOOL, INT32, INT64
from tracer.core.tracing import apply
from tracer.distributed.primitive import Call, collective
from tracer.distributed.world import rank, size
from tracer.numpy import stack
from tracer.numpy.promotion import as_inexact, cast
from tracer.transforms.arguments import named_array


def barrier() -> None:
    """Wait until every rank has got here."""
    _exchange("sum", "`barrier`", ())


def all_sum(x: Any) -> Any:
    """Sum each array in `x` over the ranks, in its own dtype. Booleans are counted."""
    return _exchange("sum", "`all_sum`", x, lambda y: cast(y, INT64) if y.dtype == BOOL else y)


def all_mean(x: Any) -> Any:
    """Return the mean over the ranks of each array in `x`. That of integers is a float."""
    return tree.map(lambda total: total / size(), _exchange("sum", "`all_mean`", x, as_inexact))


def all_gather(x: Any) -> Any:
    """Return each array in `x` from every rank, stacked in their order along a new first axis."""
    return _exchange("gather", "`all_gather`", x)


def broadcast(x: Any, root: int = 0) -> Any:
    """Return the `x` of the rank `root`. The others give one with the same shapes and dtypes."""
    if not isinstance(root, numbers.Integral) or isinstance(root, bool):
        raise TypeError(f"`broadcast` needs a Python integer as `root`, got {root!r:.60}.")
    if not 0 <= root < size():
        raise ValueError(f"`broadcast` needs a `root` from 0 to {size() - 1}, got {root}.")
    return _exchange("broadcast", f"`broadcast` from rank {root}", x, root=int(root))


def _exchange(
    kind: str, title: str, x: Any, prepare: Callable[[Array], Array] = lambda y: y, root: int = 0
) -> Any:
    """Apply one collective to all the leaves of `x`, each converted by `prepare`."""
    leaves, structure = tree.flatten(x)
    names = tuple(f"x{path}" for path in tree.leaf_paths(structure))
    advice = "Pass only arrays and numbers."
    operands = [
        prepare(named_array(leaf, f"{title} cannot send `{name}`", advice, borrow=True))
        for leaf, name in zip(leaves, names, strict=True)
    ]
    sent = [_as_sent(kind, x) for x in operands]
    # A converted array's name tells its own dtype, so that ranks with unlike dtypes still disagree.
    pairs = zip(names, operands, sent, strict=True)
    names = tuple(name if x.dtype == y.dtype else f"{name}: {x.dtype}" for name, x, y in pairs)
    results = apply(collective, sent, {"call": Call(kind, rank(), size(), root, title, names)})
    return structure.unflatten(map(_as_received, operands, results))


def _as_sent(kind: str, x: Array) -> Array:
    if x.dtype.kind == "c":
        return stack(prim.parts_of(x), -1)
    # Open MPI's vector sums of 8- and 16-bit integers saturate, where NumPy's wrap around.
    return cast(x, INT32) if kind == "sum" and x.dtype.itemsize < 4 else x


def _as_received(x: Array, y: Array) -> Array:
    whole = prim.make_complex(y[..., 0], y[..., 1]) if x.dtype.kind == "c" else y
    return cast(whole, x.dtype, x.weak)


class Share(NamedTuple):
    """One rank trains on the `size` examples from `start`, in a shared batch of `total`."""

    start: int
    size: int
    total: int
    weight: float
    """Its means count for this much in those of the batch."""

    @staticmethod
    def of(total: int) -> "Share":
        """Return this rank's share. The lowest ranks get the odd examples. One with none takes
        the first again, with no weight, so that it meets the others at each collective."""
        own, (least, odd) = rank(), divmod(total, size())
        start, count = own * least + min(own, odd), least + (own < odd)
        return Share(start, count, total, count / total) if count else Share(0, 1, total, 0.0)

    def mean(self, means: Any) -> Any:
        """Return the means over the batch, from those over each rank's share."""
        return all_sum(tree.map(lambda x: x * self.weight, means))
