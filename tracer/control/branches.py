"""The branches that users write: `cond` and `switch`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tracer import primitives as prim
from tracer.control import builders, stepping
from tracer.control.bodies import (
    Body,
    Runner,
    common_type,
    converted,
    flatten_named,
    like,
    run_bodies,
    with_weakness,
)
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.dtypes import INT64, UINT64
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.modes import entry_point, modes
from tracer.transforms.arguments import Function, named_array


@entry_point
def cond(pred: Any, true_fun: Function, false_fun: Function, *operands: Any) -> Any:
    """`true_fun(*operands)` if the scalar `pred` is not zero, and otherwise `false_fun(*operands)`.

    Both are traced, and only one runs.
    """
    x = _scalar("cond", "pred", pred)
    index = prim.convert(x if x.dtype.kind == "b" else prim.not_equal(x, 0), INT64)
    return _choose("cond", index, {"false_fun": false_fun, "true_fun": true_fun}, operands)


@entry_point
def switch(index: Any, branches: Sequence[Function], *operands: Any) -> Any:
    """`branches[index](*operands)`, where an index out of range takes the nearest branch."""
    x = _scalar("switch", "index", index)
    if x.dtype.kind not in "iu":
        raise DTypeError(
            f"`switch` needs an integer `index`, got {x.type}.\n"
            "Convert it with `.astype(int)`, or use `cond`."
        )
    named = {f"branches[{number}]": branch for number, branch in enumerate(branches)}
    if not named:
        raise ValueError("`switch` needs at least one branch, got none.")
    x = x if x.dtype == UINT64 else prim.convert(x, INT64)
    clamped = prim.minimum(prim.maximum(x, 0), len(named) - 1)
    return _choose("switch", prim.convert(clamped, INT64), named, operands)


def _scalar(operation: str, name: str, value: Any) -> Array:
    x = named_array(value, f"`{operation}` cannot trace `{name}`", "Pass a scalar.")
    if x.shape:
        raise ShapeError(
            f"`{operation}` needs a scalar `{name}`, got {x.type}.\n"
            "To choose for each element, use `where` or `vmap`."
        )
    return x


def _choose(operation: str, index: Array, branches: dict[str, Function], operands: Any) -> Any:
    arrays, structure = flatten_named(operation, "operands", operands)
    if modes.in_python and (chosen := stepping.known(index)) is not None:
        return stepping.call(operation, list(branches.values())[chosen], *operands)
    inputs = [like(x) for x in arrays]
    bodies = [Body(operation, branch, structure, inputs) for branch in branches.values()]
    first, out_tree, types = next(iter(branches)), bodies[0].out_tree, bodies[0].results
    needs = f"`{operation}` needs branches whose results are alike"
    for name, body in zip(branches, bodies, strict=True):
        if not body.out_tree.pairs_with(out_tree):
            raise TypeError(
                f"{needs}, got {out_tree} from `{first}` and {body.out_tree} from `{name}`.\n"
                "Return the same containers, with the same keys, from each."
            )
        fault = f"is {{a}} from `{first}` and {{b}} from `{name}`."
        types = [
            common_type(a, b, f"{needs}, but `result{path}` {fault}")
            for a, b, path in zip(types, body.results, tree.leaf_paths(out_tree), strict=True)
        ]

    def program(runners: list[Runner], values: list[Array]) -> Any:
        def branch(runner: Runner) -> list[Array]:
            return converted(runner(values[1:]), types)

        return builders.cond(values[0], [partial(branch, runner) for runner in runners])

    results = run_bodies(program, bodies, [index, *arrays], ("cond", tuple(types)))
    return out_tree.unflatten(with_weakness(results, types))
