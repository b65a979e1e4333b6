"""The control flow that users write: `scan`, `while_loop`, `fori_loop`, `map`, `cond`, `switch`."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tracer import primitives as prim
from tracer.control_flow import builders
from tracer.control_flow.bodies import (
    Body,
    Runner,
    call_in_python,
    carry_of,
    common_type,
    converted,
    flatten_named,
    known_choice,
    like,
    next_carry_types,
    require_one_boolean,
    run_bodies,
    scan_in_python,
    while_in_python,
    with_weakness,
)
from tracer.core import dtypes, tree
from tracer.core.array import Array
from tracer.core.context import context, entry_point
from tracer.core.dtypes import INT64, UINT64
from tracer.core.errors import ConcretizationError, DTypeError, ShapeError
from tracer.primitives.validation import check_fits
from tracer.transforms.arguments import Function, named_array, require_callable
from tracer.transforms.staging import Input
from tracer.transforms.vmap import row_of, row_type, vmap


def _trace_until_settled(
    operation: str,
    trace: Callable[[list[Input]], tuple[Body, tree.TreeDef]],
    init: Sequence[Array],
    structure: tree.TreeDef,
    names: Sequence[str] | None = None,
) -> tuple[Body, list[Input]]:
    """Trace a body until its carry's weak leaves have the types that it gives them.

    `trace` gives the body for a carry, and the structure of the carry that it returns.
    """
    types = [like(x) for x in init]
    while True:
        body, returned = trace(types)
        settled = next_carry_types(operation, (types, structure), (body.results, returned), names)
        if settled == types:
            return body, types
        types = settled


@entry_point
def scan(
    f: Function,
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Return the last carry and the stacked `y` of `carry, y = f(carry, x)`, over rows of `xs`.

    `length` is needed if `xs` has no arrays. With `reverse` the rows are taken, and the results
    placed, from last to first. Each trip of the compiled loop makes `unroll` steps; True is all.
    """
    return _scan("scan", f, init, xs, length, bool(reverse), unroll)


def _scan(
    operation: str,
    f: Function,
    init: Any,
    xs: Any,
    length: int | None,
    reverse: bool = False,
    unroll: int | bool = 1,
    names: Sequence[str] | None = None,
) -> tuple[Any, Any]:
    """Check the arguments, trace the body, and record the loop or run it compiled."""
    carry, carry_tree = flatten_named(operation, "init", init)
    stacks, xs_tree = flatten_named(operation, "xs", xs)
    steps, count = _common_length(operation, stacks, xs_tree, length), len(carry)
    group = _steps_per_trip(unroll, steps)
    if context.in_python and steps:
        return scan_in_python(operation, f, init, xs, steps, reverse, names)
    rows = [Input(row_type(x.type), x.weak) for x in stacks]

    def trace(types: list[Input]) -> tuple[Body, tree.TreeDef]:
        body = Body(operation, f, tree.structure((init, xs)), [*types, *rows], names)
        return body, carry_of(body.out_tree)

    body, types = _trace_until_settled(operation, trace, carry, carry_tree, names)

    def program(runners: list[Runner], operands: list[Array]) -> list[Array]:
        def step(state: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
            results = runners[0]([*state, *x])
            return converted(results[:count], types), results[count:]

        start = converted(operands[:count], types)
        last, ys = _unrolled_scan(step, start, operands[count:], steps, reverse, group)
        return [*last, *ys]

    options = "scan", tuple(types), steps, reverse, group
    results = run_bodies(program, [body], [*carry, *stacks], options)
    last, ys = body.out_tree.unflatten(with_weakness(results, types + body.results[count:]))
    return last, ys


def _common_length(
    operation: str, stacks: Sequence[Array], structure: tree.TreeDef, length: int | None
) -> int:
    """Return the number of steps, on which `length` and every array of `xs` must agree."""
    lengths = {} if length is None else {"length": operator.index(length)}
    for x, path in zip(stacks, tree.leaf_paths(structure), strict=True):
        if not x.shape:
            raise ShapeError(
                f"`{operation}` needs a first axis to step along, got {x.type} for `xs{path}`.\n"
                "Make a list one array with `asarray`, and close over what every step shares."
            )
        lengths[f"xs{path}"] = x.shape[0]
    if not lengths:
        raise ValueError(f"`{operation}` needs an array in `xs`, or a `length`, got neither.")
    found = ", ".join(f"{size} for `{name}`" for name, size in lengths.items())
    if len(set(lengths.values())) > 1 or min(lengths.values()) < 0:
        raise ShapeError(
            f"`{operation}` needs one length, of 0 or more, got {found}.\n"
            "Put the axis of steps first, and close over what is the same for every step."
        )
    if max(lengths.values()) >= 2**63:
        raise OverflowError(
            f"`{operation}` counts its steps in an int64, got {found}.\nUse `while_loop` instead."
        )
    return next(iter(lengths.values()))


def _steps_per_trip(unroll: int | bool, length: int) -> int:
    if isinstance(unroll, bool):
        return length if unroll else 1
    if operator.index(unroll) < 0:
        raise ValueError(f"`unroll` must be a bool or a number of steps, got {unroll}.")
    return min(unroll, length) or length


def _spans(length: int, size: int) -> list[tuple[int, int, int]]:
    """Return the start, number and size of the whole groups of rows, and of any remainder."""
    groups, rest = divmod(length, size)
    return [(0, groups, size), (length - rest, 1, rest)] if rest else [(0, groups, size)]


def _grouped(x: Array, start: int, groups: int, size: int) -> Array:
    rows = prim.slice_axis(x, 0, start, groups * size)
    return prim.reshape(rows, (groups, size, *x.shape[1:]))


def _ungrouped(x: Array) -> Array:
    return prim.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


def _unrolled_scan(
    step: Callable[[Any, Any], Any],
    carry: list[Array],
    xs: list[Array],
    length: int,
    reverse: bool,
    group: int,
) -> tuple[list[Array], list[Array]]:
    """Unroll a scan by `group` steps, with a second loop for the remainder."""
    if group <= 1:
        return builders.scan(step, carry, xs, length, reverse)

    def trip(size: int, state: list[Array], blocks: list[Array]) -> tuple[Any, Any]:
        ys = {}
        for index in reversed(range(size)) if reverse else range(size):
            state, y = step(state, [row_of(x, index) for x in blocks])
            ys[index] = [prim.reshape(row, (1, *row.shape)) for row in y]
        columns = zip(*(ys[index] for index in range(size)), strict=True)
        return state, [prim.concatenate(column, 0) for column in columns]

    spans, parts = _spans(length, group), {}
    for start, count, size in reversed(spans) if reverse else spans:
        blocks = [_grouped(x, start, count, size) for x in xs]
        carry, ys = builders.scan(partial(trip, size), carry, blocks, count, reverse)
        parts[start] = [_ungrouped(y) for y in ys]
    columns = zip(*(parts[start] for start in sorted(parts)), strict=True)
    return carry, [prim.concatenate(column, 0) for column in columns]


@entry_point
def while_loop(cond_fun: Function, body_fun: Function, init_val: Any) -> Any:
    """Repeat `val = body_fun(val)`, from `init_val`, for as long as `cond_fun(val)` holds.

    Its gradient takes `n log n` steps for `n` trips, and memory for 32 copies of the carry.
    """
    return _while_loop("while_loop", cond_fun, body_fun, init_val)


def _while_loop(
    operation: str, holds: Function, advance: Function, init: Any, names: list[str] | None = None
) -> Any:
    """Trace the test and the body, and record the loop or run it compiled."""
    if context.in_python:
        init, has_ended = while_in_python(operation, holds, advance, init, names)
        if has_ended:
            return init
    carry, structure = flatten_named(operation, "init_val", init)
    arguments = tree.structure((init,))

    def trace(types: list[Input]) -> tuple[Body, tree.TreeDef]:
        body = Body(operation, advance, arguments, types)
        return body, body.out_tree

    body, types = _trace_until_settled(operation, trace, carry, structure, names)
    test = Body(operation, holds, arguments, types)
    require_one_boolean(test.out_tree, test.results)

    def program(runners: list[Runner], operands: list[Array]) -> Any:
        return builders.while_loop(
            lambda state: runners[0](state)[0],
            lambda state: converted(runners[1](state), types),
            converted(operands, types),
        )

    results = run_bodies(program, [test, body], carry, ("while", tuple(types)))
    return structure.unflatten(with_weakness(results, types))


@entry_point
def fori_loop(
    lower: Any, upper: Any, body_fun: Function, init_val: Any, *, unroll: int | bool | None = None
) -> Any:
    """Repeat `val = body_fun(i, val)`, from `init_val`, for each `i` in `range(lower, upper)`.

    It is a `scan` if the bounds are known while tracing, and otherwise a `while_loop`.
    """
    require_callable("fori_loop", body_fun)
    bounds = [
        named_array(x, "`fori_loop` cannot trace a bound", "Pass integers.") for x in (lower, upper)
    ]
    dtype, weak = dtypes.promote((x.dtype, x.weak) for x in bounds)
    if dtype.kind not in "iu" or any(x.shape or x.dtype.kind not in "iu" for x in bounds):
        raise DTypeError(
            f"`fori_loop` needs integer scalars as bounds, got {bounds[0].type} and "
            f"{bounds[1].type}.\nConvert them with `int` or `.astype(int)`."
        )
    for bound in bounds:
        check_fits(bound, dtype)
    start, stop = (prim.convert(x, dtype).with_weak(weak) for x in bounds)
    _, structure = flatten_named("fori_loop", "init_val", init_val)
    names = ["i", *(f"carry{path}" for path in tree.leaf_paths(structure))]

    def advance(carry: Any) -> Any:
        return prim.add(carry[0], 1), body_fun(*carry)

    def step(carry: Any, _: None) -> tuple[Any, None]:
        return advance(carry), None

    try:
        length = max(int(bounds[1]) - int(bounds[0]), 0)
    except ConcretizationError:
        length = None
    init = start, init_val
    if length is not None:
        unroll = 1 if unroll is None else unroll
        return _scan("fori_loop", step, init, None, length, False, unroll, names)[0][1]
    if unroll is not None and unroll is not False and (unroll is True or unroll != 1):
        raise ValueError(
            f"`fori_loop` can unroll only between bounds known while tracing, got {unroll=}.\n"
            "Leave `unroll` out, or make the bounds static."
        )
    return _while_loop("fori_loop", lambda x: prim.less(x[0], stop), advance, init, names)[1]


@entry_point
def map(f: Function, xs: Any, *, batch_size: int | None = None) -> Any:
    """Stack `f` of each row of `xs`. With `batch_size`, `vmap` takes that many rows a step."""
    require_callable("map", f)

    def each(function: Function, rows: Any) -> Any:
        return _scan("map", lambda _, x: (None, function(x)), None, rows, None)[1]

    if batch_size is None:
        return each(f, xs)
    if operator.index(batch_size) < 0:
        raise ValueError(f"`batch_size` must be a number of rows, or 0 for all, got {batch_size}.")
    stacks, structure = flatten_named("map", "xs", xs)
    length = _common_length("map", stacks, structure, None)

    def batches(start: int, count: int, size: int) -> Any:
        blocks = structure.unflatten([_grouped(x, start, count, size) for x in stacks])
        return tree.map(_ungrouped, each(vmap(f), blocks))

    parts = [batches(*span) for span in _spans(length, min(batch_size, length) or length or 1)]
    return tree.map(lambda *column: prim.concatenate(column, 0), *parts)


@entry_point
def cond(
    pred: Any, true_fun: Function, false_fun: Function, *operands: Any, operand: Any = ...
) -> Any:
    """Return `true_fun(*operands)` if the scalar `pred` is not 0, or else `false_fun(*operands)`.

    Both are traced, and only one runs. A single operand may be given by name.
    """
    x = _scalar("cond", "pred", pred)
    index = prim.convert(x if x.dtype.kind == "b" else prim.not_equal(x, 0), INT64)
    branches = {"false_fun": false_fun, "true_fun": true_fun}
    return _choose("cond", index, branches, _operands(operands, operand))


@entry_point
def switch(index: Any, branches: Sequence[Function], *operands: Any, operand: Any = ...) -> Any:
    """Return `branches[index](*operands)`. An index out of range takes the nearest branch."""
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
    return _choose("switch", prim.convert(clamped, INT64), named, _operands(operands, operand))


def _operands(by_position: tuple[Any, ...], by_name: Any) -> tuple[Any, ...]:
    if by_position and by_name is not ...:
        raise TypeError("Expected operands by position or one `operand` by name, got both.")
    return by_position if by_name is ... else (by_name,)


def _scalar(operation: str, name: str, value: Any) -> Array:
    x = named_array(value, f"`{operation}` cannot trace `{name}`", "Pass a scalar.")
    if x.shape:
        raise ShapeError(
            f"`{operation}` needs a scalar `{name}`, got {x.type}.\n"
            "To choose for each element, use `where` or `vmap`."
        )
    return x


def _choose(operation: str, index: Array, branches: dict[str, Function], operands: Any) -> Any:
    """Trace every branch, find types that suit all of their results, and record a `cond`."""
    arrays, structure = flatten_named(operation, "operands", operands)
    if context.in_python and (chosen := known_choice(index)) is not None:
        return call_in_python(operation, list(branches.values())[chosen], *operands)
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
