"""Jitted functions, loops and branches as Python runs them, under `disable_jit`."""

from collections.abc import Sequence
from typing import Any

from tracer import primitives as prim
from tracer.control_flow.bodies import (
    carry_of,
    converted,
    flatten_named,
    like,
    next_carry_types,
    require_one_boolean,
    with_weakness,
)
from tracer.core import dtypes, tree
from tracer.core.array import Array
from tracer.core.errors import ConcretizationError
from tracer.core.tracing import to_array
from tracer.transforms.arguments import Arguments, Function, require_callable
from tracer.transforms.staging import result_arrays

Names = Sequence[str] | None


def run(arguments: Arguments) -> Any:
    """The call, which takes and gives arrays just as it would if it were traced."""
    arrays = [arguments.array(index) for index in range(len(arguments.leaves))]
    results, structure = result_arrays(arguments, arrays)
    return structure.unflatten(results)


def call(operation: str, function: Function, *args: Any) -> Any:
    require_callable(operation, function)
    return run(Arguments(operation, function, args, {}))


def known(choice: Array) -> int | None:
    """None where Python cannot choose, as when the lanes of a `vmap` may differ."""
    try:
        return int(choice)
    except ConcretizationError:
        return None


def _next_carry(operation: str, old: Any, new: Any, names: Names) -> Any:
    taken, structure = flatten_named(operation, "init", old)
    returned, new_structure = tree.flatten(new)
    types = next_carry_types(
        operation, ([*map(like, taken)], structure), ([*map(like, returned)], new_structure), names
    )
    return structure.unflatten(with_weakness(converted(returned, types), types))


def scan(
    operation: str, f: Function, carry: Any, xs: Any, length: int, reverse: bool, names: Names
) -> tuple[Any, Any]:
    stacks, structure = tree.flatten(tree.map(to_array, xs))
    ys = []
    for step in reversed(range(length)) if reverse else range(length):
        rows = [prim.reshape(prim.slice_axis(x, 0, step, 1), x.shape[1:]) for x in stacks]
        result = call(operation, f, carry, structure.unflatten(rows))
        carry_of(tree.structure(result))
        carry = _next_carry(operation, carry, result[0], names)
        ys.append(result[1])
    return carry, tree.map(_stacked, *(reversed(ys) if reverse else ys))


def _stacked(*rows: Array) -> Array:
    """The first rows may be weak, and so have another dtype than the rest."""
    dtype, weak = dtypes.promote((x.dtype, x.weak) for x in rows)
    parts = [prim.reshape(prim.convert(x, dtype), (1, *x.shape)) for x in rows]
    return prim.concatenate(parts, 0).with_weak(weak)


def while_loop(
    operation: str, holds: Function, advance: Function, carry: Any, names: Names
) -> tuple[Any, bool]:
    """The carry after all the steps that Python can decide on, and whether that is the last."""
    while True:
        test, structure = tree.flatten(call(operation, holds, carry))
        require_one_boolean(structure, [*map(like, test)])
        if not (goes_on := known(test[0])):
            return tree.map(to_array, carry), goes_on is not None
        carry = _next_carry(operation, carry, call(operation, advance, carry), names)
