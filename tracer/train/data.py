"""Sets of examples: pytrees of arrays that share their first axis, and checks of arguments."""

import numbers
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tracer import lax, tree
from tracer import numpy as tnp
from tracer.core.array import Array
from tracer.core.devices import Device
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.tree import IsLeaf, leaf_paths
from tracer.jit.api import compiled
from tracer.jit.placement import default_backend, device_get, device_put
from tracer.transforms.inspection import ShapeDtypeStruct


@dataclass(frozen=True)
class Examples:
    """A set of examples has inputs and targets. With no targets, the inputs are their own."""

    x: Any
    y: Any
    prefix: str = ""
    """This comes before `x` and `y` in messages."""
    first_row: int = 0
    """The examples begin at this row of the user's arrays."""

    def __len__(self) -> int:
        return len(tree.leaves(self.x)[0])

    @property
    def targets(self) -> Any:
        return self.x if self.y is None else self.y

    def named_arrays(self) -> list[tuple[str, Any]]:
        return named_leaves(f"{self.prefix}x", self.x) + named_leaves(f"{self.prefix}y", self.y)

    def fingerprint(self) -> str:
        """Describe each array by its type and a checksum of all of it, which takes one pass."""
        return ", ".join(
            f"`{name}` as {x.dtype}{list(x.shape)} with the checksum {_checksum(x):08x}"
            for name, x in named_leaves("x", self.x) + named_leaves("y", self.y)
        )

    def on(self, device: Device | None) -> "Examples":
        """Copy the examples to `device` once, which a compiled call would do each time."""
        if device is None:
            return self
        x, y = device_put((self.x, self.y), device)
        return replace(self, x=x, y=y)

    def window(self, start: int, size: int) -> tuple[Any, Any]:
        """Return consecutive rows of `x` and `y`. On the host they are views."""

        def rows(array: Any) -> Any:
            if isinstance(array, np.ndarray):
                return array[start : start + size]
            return _rows(array, np.int64(start), size=size)

        return tree.map(rows, (self.x, self.y))

    def batch_shapes(self, size: int) -> tuple[Any, Any]:
        """Describe `x` and `y` for a batch of `size` examples."""
        return tree.map(lambda x: ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), (self.x, self.y))

    def window_size(self, batch_size: int) -> int:
        """Choose a size that leaves no remainder if it can, since each size is compiled for."""
        require_count("batch_size", batch_size)
        count = len(self)
        most = min(batch_size, count)
        return next((size for size in range(most, most // 2, -1) if count % size == 0), most)

    def windows(self, size: int) -> list[tuple[int, int]]:
        """Return the starts and sizes of windows that cover the set."""
        count = len(self)
        return [(start, min(size, count - start)) for start in range(0, count, size)]


def _checksum(array: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(device_get(array)).reshape(-1).view(np.uint8).data)


@compiled
def _rows(array: Any, start: Any, *, size: int) -> Any:
    return lax.dynamic_slice_in_dim(array, start, size, mode="clip")


def require_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"`{name}` must be an integer, got {value!r:.60}.")
    if int(value) < least:
        raise ValueError(f"`{name}` must be at least {least}, got {value}.")


def require_function(name: str, value: Any, form: str) -> None:
    if not callable(value):
        raise TypeError(f"`{name}` must be called as `{form}`, got {value!r:.60}.")


@contextmanager
def noting(note: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


def named_leaves(name: str, arrays: Any, is_leaf: IsLeaf = None) -> list[tuple[str, Any]]:
    leaves, structure = tree.flatten(arrays, is_leaf)
    return [(name + path, leaf) for path, leaf in zip(leaf_paths(structure), leaves, strict=True)]


def device_of(model: Any, *sets: Examples | None) -> Device | None:
    """Return the device that compiled code would run on, or None if that is the CPU by default."""
    leaves = tree.leaves([model, *[(data.x, data.y) for data in sets if data]])
    placed = {x.placement for x in leaves if isinstance(x, Array) and x.placement}
    if len(placed) > 1:
        raise ValueError(
            "The model and the data must be on one device, got "
            f"{' and '.join(sorted(map(str, placed)))}.\nMove them with `tracer.device_put`."
        )
    if placed:
        return placed.pop()
    return None if default_backend() == "cpu" else device_put(0).device


def examples(x: Any, y: Any, prefix: str = "") -> Examples:
    """Return the user's data, checked, and in a form that compiled code reads without a copy."""
    data = Examples(_arrays(f"{prefix}x", x), _arrays(f"{prefix}y", y), prefix)
    if not tree.leaves(data.x):
        raise ValueError(f"`{prefix}x` must hold at least one array of examples, got {x!r:.60}.")
    (first, inputs), *others = data.named_arrays()
    for name, array in others:
        if len(array) != len(inputs):
            raise ShapeError(
                f"`{first}` has {len(inputs):,} examples, but `{name}` has {len(array):,}: their "
                f"shapes are {inputs.shape} and {array.shape}.\n"
                "Every array needs one row for each example. `np.stack` joins a list of rows."
            )
    if not len(data):
        raise ValueError(f"`{first}` must have at least one example, got the shape {inputs.shape}.")
    return data


def _is_nested_scalars(value: Any) -> bool:
    """Return whether `value` is a list that stands for one array, and not for a tree of them."""
    if type(value) not in (list, tuple):
        return False
    return not value or np.isscalar(value[0]) or _is_nested_scalars(value[0])


def _arrays(name: str, data: Any) -> Any:
    leaves, structure = tree.flatten(data, is_leaf=_is_nested_scalars)
    pairs = zip(leaf_paths(structure), leaves, strict=True)
    return structure.unflatten(_array(name + path, leaf) for path, leaf in pairs)


def _array(name: str, value: Any) -> Any:
    """Return one leaf of the data as an array that is on a device, or C-contiguous on the host."""
    is_foreign = hasattr(value, "__cuda_array_interface__") and not isinstance(value, Array)
    if is_foreign or isinstance(value, np.ma.MaskedArray):  # NumPy would drop a mask silently.
        value = tnp.asarray(value)
    if not (isinstance(value, Array) and value.placement):
        with noting(f"`{name}` must make one array, whose rows all have one shape."):
            value = np.asarray(value)
        if value.dtype.kind not in "biuf":
            raise DTypeError(
                f"`{name}` must be an array of numbers, got one of {value.dtype}.\nConvert a table "
                "of mixed columns with `.astype(np.float32)`. To number classes that have names, "
                "use `np.unique(names, return_inverse=True)`."
            )
        value = np.require(value, value.dtype.newbyteorder("="), ["C_CONTIGUOUS", "ALIGNED"])
    if not value.ndim:
        raise ShapeError(f"`{name}` must have one row for each example, got a scalar.")
    return value


def split(x: Any, y: Any, validation: Any) -> tuple[Examples, Examples | None]:
    """Return the examples to train on, and those to validate on."""
    data = examples(x, y)
    if validation is None:
        return data, None
    if isinstance(validation, numbers.Real):
        held = round(len(data) * float(validation)) if 0 < float(validation) < 1 else 0
        if not 0 < held < len(data):
            raise ValueError(
                f"`validation` must be a fraction that leaves examples on both sides, got "
                f"{validation} of {len(data):,}.\nFor no validation, pass None."
            )
        kept = len(data) - held
        return Examples(*data.window(0, kept)), Examples(*data.window(kept, held), first_row=kept)
    has_targets = data.y is not None
    is_pair = isinstance(validation, tuple | list) and len(validation) == 2
    if not is_pair or (validation[1] is not None) != has_targets:
        pair = "(x, y)" if has_targets else "(x, None)"
        raise TypeError(f"`validation` must be a fraction or `{pair}`, got {validation!r:.60}.")
    return data, examples(*validation, prefix="validation ")  # type: ignore[misc]
