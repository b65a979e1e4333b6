"""What lasts for one call of `Layer.train`: its keys, and its right to change `State`."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tracer import random
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.context import Mode
from tracer.core.errors import ShapeError
from tracer.core.tracing import current_trace
from tracer.distributed.collectives import Share
from tracer.distributed.world import rank
from tracer.numpy.promotion import ArrayLike, cast, operand
from tracer.primitives import stop_gradient

# These trace their function at every call and run it at most once, so a key in it is used once.
_RUN_ONCE = frozenset({"checkpoint", "cond", "switch", "grad", "value_and_grad", "jvp", "vjp"})


class State:
    """A `State` holds an array of a layer that no optimiser changes, such as a running mean."""

    __slots__ = ("_value",)

    def __init__(self, value: Any) -> None:
        self._value = value

    @property
    def value(self) -> Any:
        return self._value

    def update(self, value: ArrayLike) -> None:
        """Under `train`, set the value that later reads and the returned model will see."""
        call = training_call("State.update")
        if transforms := call.inner_transforms():
            raise RuntimeError(
                f"A layer with State, such as BatchNorm, is being trained inside "
                f"`{transforms[0]}`, from which its update cannot get out.\n"
                f"Call it outside `{transforms[0]}`. Or return `layer.train(x, key=key)` from "
                "the inner function, and give the new layer to `layer.keep_state`."
            )
        if id(self) not in call.nodes:
            raise RuntimeError(
                "A layer with State, such as BatchNorm, is not part of the model being trained, "
                "so its update would be lost.\nMake it an attribute of the model and call that, "
                "not a copy. To use it as it is, call `layer.infer(x)`."
            )
        old, new = operand(self._value), operand(value)
        if new.shape != old.shape:
            raise ShapeError(f"State.update needs a value like {old.type}, got {new.type}.")
        self._value = stop_gradient(cast(new, old.dtype, old.weak))
        call.has_updates = True

    def __repr__(self) -> str:
        return f"State({self._value!r})"


tree.register_node(
    State, lambda state: ((state._value,), None), lambda _, children: State(*children)
)
tree.name_children(State, lambda _: ["value"])


def is_state(value: Any) -> bool:
    return isinstance(value, State)


class TrainingCall:
    """One call of `train` works on a copy of the model, whose layers and states are `nodes`."""

    def __init__(self, nodes: list[Any], key: Array | None, share: Share | None = None) -> None:
        self.nodes = {id(node): node for node in nodes}
        self.has_updates = False
        self.unkept: str | None = None
        """This names a layer whose own `train`, within this one, gave state that is not kept."""
        self._key = key
        self._keys_given = 0
        self._trace = current_trace()
        outer = TRAINING.value
        # A jitted function would keep one share's numbers for the next.
        is_inherited = outer and "jit" not in outer.inner_transforms()
        self.share: Share | None = outer.share if is_inherited else share
        """This is this rank's part of the batch, if other ranks have the rest."""

    def inner_transforms(self) -> list[str]:
        """Return the transforms that began within `train` and are tracing, the innermost first."""
        names, trace = [], current_trace()
        while trace is not None and trace is not self._trace:
            names.append(trace.transform)
            trace = trace.parent
        return names

    def next_key(self, layer: str) -> Array:
        """Return a key of this rank's own, since its examples are not the others'."""
        key = self.next_common_key(layer)
        return key if self.share is None else random.fold_in(key, rank())

    def next_common_key(self, layer: str) -> Array:
        """Return a new key that is the same on every rank, unless a transform would reuse it."""
        if self._key is None:
            raise ValueError(
                f"{layer} needs random numbers to train, but `train` was given no key.\n"
                "Write `model.train(x, key=key)`, with a new key for each step."
            )
        if repeating := [name for name in self.inner_transforms() if name not in _RUN_ONCE]:
            raise RuntimeError(
                f"{layer} is being trained inside `{repeating[0]}`, whose steps, elements or calls "
                f"would all get the same random numbers.\nCall it outside `{repeating[0]}`. Or "
                "pass in keys split from `self.next_key()`, and call `layer.train(x, key=key)`."
            )
        self._keys_given += 1
        return random.fold_in(self._key, self._keys_given)


TRAINING = Mode("Layer.train")
"""Its value is a `TrainingCall` under `train`, False under `infer`, and otherwise None."""


def on_share(share: Share | None) -> AbstractContextManager[None]:
    """Return a context in which `train` is given only this share of a batch."""
    return nullcontext() if share is None else TRAINING.set_to(TrainingCall([], None, share))


def training_call(subject: str) -> TrainingCall:
    call: TrainingCall | None = TRAINING.value
    if not call:
        raise RuntimeError(
            f"`{subject}` works only under `model.train(...)`, and this call is inference.\n"
            "Put it under `if self.is_training:`."
        )
    return call
