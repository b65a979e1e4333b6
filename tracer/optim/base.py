"""What an optimiser is, how it checks its hyper-parameters, and how it walks a model."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from tracer import numpy as tnp
from tracer import tree
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.core.tracing import Tracer, current_trace
from tracer.core.tree import leaf_paths
from tracer.nn.training import State, is_state
from tracer.numpy.promotion import cast, operand

Scalar: TypeAlias = Any
"""A scalar is a number or an array of one, and may be traced."""
Tree: TypeAlias = Any


class Range(NamedTuple):
    words: str
    holds: Callable[[float], bool]


FINITE = Range("finite", math.isfinite)
POSITIVE = Range("above 0", lambda x: x > 0)
NOT_NEGATIVE = Range("finite and at least 0", lambda x: 0 <= x < math.inf)
FRACTION = Range("at least 0 and below 1", lambda x: 0 <= x < 1)


def checked(name: str, value: Scalar, allowed: Range = NOT_NEGATIVE) -> Scalar:
    """Return a hyper-parameter as a weak float, and check its range unless it is traced."""
    if isinstance(value, Array | np.ndarray):
        is_number = value.shape == () and value.dtype.kind in "iuf"
    else:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number:
        advice = "\nTo try several values at once, use `vmap`." if hasattr(value, "shape") else ""
        raise TypeError(f"`{name}` must be one number, got {value!r:.60}.{advice}")
    if isinstance(value, Tracer):
        return cast(value, dtypes.FLOAT64, weak=True)
    if not allowed.holds(float(value)):
        raise ValueError(f"`{name}` must be {allowed.words}, got {value}.")
    return float(value)


class Update(Protocol):
    def __call__(self, updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]: ...


class GradientTransformation(NamedTuple):
    """Call `state = init(params)`, and then `updates, state = update(gradients, state, params)`."""

    init: Callable[[Tree], Tree]
    update: Update


def chain(*transformations: GradientTransformation) -> GradientTransformation:
    """Apply each transformation to the updates of the last. The state is a tuple of theirs."""
    for part in transformations:
        if not (hasattr(part, "init") and hasattr(part, "update")):
            raise TypeError(
                f"`chain` needs transformations, got {part!r:.60}.\n"
                "Call each, and pass them one by one: `chain(clip(1.0), adam(0.001))`."
            )

    def init(params: Tree) -> Tree:
        return tuple(part.init(params) for part in transformations)

    return GradientTransformation(init, _ChainUpdate([part.update for part in transformations]))


@tree.register_dataclass
@dataclass(frozen=True, eq=False)
class _ChainUpdate:
    """This is the `update` of a chain. It is a pytree, so that `fixed_rates` finds its rates."""

    parts: list[Update]

    def __call__(self, updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        require_state(state, tuple, len(self.parts))
        states = []
        for update, own in zip(self.parts, state, strict=True):
            updates, own = update(updates, own, params)
            states.append(own)
        return updates, tuple(states)


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """Add `updates` to `params`, in the dtypes of `params`. An `nn.State` is kept as it is."""
    return map_trained(tnp.add, params, updates, untrained=lambda state: state)


def require_state(state: Tree, kind: type, length: int | None = None) -> None:
    is_other_chain = isinstance(state, tuple) and length not in (None, len(state))
    if is_other_chain or type(state) is not kind:
        found = tree.structure(state)
        raise TypeError(
            f"Expected the state that this optimiser's `init` made, got {found!r:.200}.\n"
            "The call is `updates, state = optimiser.update(gradients, state, params)`."
        )


def map_trained(
    function: Callable[..., Array],
    first: Tree,
    *others: Tree,
    untrained: Callable[[State], State] = lambda state: tree.map(tnp.zeros_like, state),
) -> Tree:
    """Map `function` over trees of arrays of equal shapes, and keep the types that `first` has.

    Types that never drift let a step compile once, and be the body of a `scan`. Each `nn.State`
    of `first` goes to `untrained` instead.
    """
    leaves, structure = tree.flatten(first, is_state)

    def apply(index: int, leaf: Any, *rest: Any) -> Any:
        if is_state(leaf):
            return untrained(leaf)
        x, *partners = (operand(value) for value in (leaf, *rest))
        if x.dtype.kind != "f":
            raise TypeError(
                f"An optimiser trains real floats, got {x.type} at {place(index)}.\n"
                "Convert it or split it into parts, or wrap it in `nn.State` to leave it as it is."
            )
        for partner in partners:
            if partner.shape != x.shape:
                raise ShapeError(
                    "Parameters, gradients and an optimiser's state need the same shapes, got "
                    f"{x.type} and {partner.type} at {place(index)}.\n"
                    "Make all of them from the same model."
                )
        return cast(function(x, *partners), x.dtype, x.weak)

    def place(index: int) -> str:
        return leaf_paths(structure)[index] or "the root"

    groups = zip(leaves, *map(structure.flatten_up_to, others), strict=True)
    return structure.unflatten([apply(index, *group) for index, group in enumerate(groups)])


def scalar_beside(params: Tree, value: Any, dtype: Any) -> Array:
    """Return a scalar for a state, on the device where the first step would leave it."""
    devices = (getattr(leaf, "placement", None) for leaf in tree.leaves(params))
    device = next(filter(None, devices), None) if current_trace() is None else None
    return tnp.full((), value, dtype, device=device)


def weak(scalar: Any) -> Array:
    """Return a scalar as a weak float, which is rounded to the dtype of each leaf that it meets."""
    return operand(scalar).with_weak(True)
