"""The functions that a user gives to a loop or a branch: tracing them, and checking their results.

Under `disable_jit` Python runs them instead, with the same checks.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tracer import primitives as prim
from tracer.control_flow import builders
from tracer.core import dtypes, tree
from tracer.core.array import Array
from tracer.core.errors import ConcretizationError, DTypeError, ShapeError
from tracer.core.graph import Type
from tracer.core.tracing import replay, to_array
from tracer.eager.interning import is_under_jit, without_data
from tracer.primitives.validation import check_fits
from tracer.transforms.arguments import Arguments, Function, named_array
from tracer.transforms.draws import generator_states, refuse_draws
from tracer.transforms.staging import Input, result_arrays, stage
from tracer.transforms.vmap import row_of

Runner = Callable[[Sequence[Array]], list[Array]]
Names = Sequence[str] | None


def flatten_named(operation: str, name: str, value: Any) -> tuple[list[Array], tree.TreeDef]:
    """Return the leaves of an argument, as borrowed arrays, and its structure."""
    leaves, structure = tree.flatten(value)
    subjects = [f"`{operation}` cannot trace `{name}{path}`" for path in tree.leaf_paths(structure)]
    pairs = zip(leaves, subjects, strict=True)
    return [named_array(*pair, "Close over it instead.", borrow=True) for pair in pairs], structure


class Body:
    """This traces a user's function on arguments of this `structure`, with leaves like `inputs`."""

    def __init__(
        self,
        operation: str,
        function: Function,
        structure: tree.TreeDef,
        inputs: Sequence[Input],
        names: Sequence[str] | None = None,
    ) -> None:
        placeholders = structure.unflatten([object()] * len(inputs))
        arguments = Arguments(operation, function, placeholders, {})
        if names:
            arguments.names[: len(names)] = names
        trace = functools.partial(stage, arguments, dict(enumerate(inputs)))
        # A branch runs once for each trace, and `jit` looks for draws in all that it traces.
        states = None if operation in ("cond", "switch") or is_under_jit() else generator_states()
        staged = trace()
        if states and states != generator_states():
            refuse_draws(f"The body of `{operation}`", lambda: trace().graph)
        self.out_tree = staged.out_tree
        self.results = list(map(Input, staged.graph.output_types, staged.out_weak))

        # Data become operands, so that the same code with other data is the same program.
        self.graph, data = without_data(staged.graph)
        self.closure = [*staged.captures, *data]


def run_bodies(
    program: Callable[[list[Runner], list[Array]], Sequence[Array]],
    bodies: Sequence[Body],
    operands: Sequence[Array],
    options: Hashable,
) -> list[Array]:
    """Call `program(a function for each body, operands)`, compiled whole if nothing is tracing.

    `options` holds all else on which `program` depends.
    """

    def runner(body: Body, closure: list[Array]) -> Runner:
        return lambda inputs: replay(body.graph, [*inputs, *closure])

    def whole(*arrays: Array) -> Sequence[Array]:
        rest = iter(arrays[len(operands) :])
        runners = [runner(body, [next(rest) for _ in body.closure]) for body in bodies]
        return program(runners, list(arrays[: len(operands)]))

    closures = [x for body in bodies for x in body.closure]
    identity = options, tuple([body.graph for body in bodies])
    return builders.as_one_program(whole, [*operands, *closures], identity)


def like(x: Array) -> Input:
    return Input(x.type, x.weak)


def common_type(a: Input, b: Input, fault: str) -> Input:
    """Return the type of a value that may be either. Only a weak one may change its dtype.

    `fault` is the error's message, with a place for each of the two types.
    """
    dtype, weak = dtypes.promote([(a.type.dtype, a.weak), (b.type.dtype, b.weak)])
    message = fault.replace("{a}", str(a.type)).replace("{b}", str(b.type))
    if a.type.shape != b.type.shape:
        raise ShapeError(f"{message}\nGive both one shape, as `broadcast_to` or `zeros_like` does.")
    if any(x.type.dtype != dtype and not x.weak for x in (a, b)):
        raise DTypeError(f"{message}\nConvert one of them with `.astype`.")
    return Input(Type(a.type.shape, dtype), weak)


def next_carry_types(
    operation: str,
    taken: tuple[Sequence[Input], tree.TreeDef],
    returned: tuple[Sequence[Input], tree.TreeDef],
    names: Sequence[str] | None,
) -> list[Input]:
    """Return the types that suit both the carry that a body takes and the one it returns."""
    (old_types, structure), (new_types, new_structure) = taken, returned
    needs = f"`{operation}` needs a body that returns a carry like the one it takes"
    if not new_structure.pairs_with(structure):
        raise TypeError(
            f"{needs}, but {structure} becomes {new_structure}.\n"
            "Return the same containers, with the same keys, as the initial value has."
        )
    names = names or [f"carry{path}" for path in tree.leaf_paths(structure)]
    return [
        common_type(old, new, f"{needs}, but `{name}` goes in as {{a}} and comes out as {{b}}.")
        for old, new, name in zip(old_types, new_types, names, strict=False)
    ]


def carry_of(result: tree.TreeDef) -> tree.TreeDef:
    """Return the structure of the carry, within that of what the body of a `scan` returns."""
    kind, children = result.kind, result.children
    if kind is None or not issubclass(kind, tuple | list) or len(children) != 2:
        raise TypeError(
            f"`scan` needs a body that returns a pair, got {result}.\n"
            "Return `(carry, y)`, with None for `y` if there is nothing to stack."
        )
    return children[0]


def require_one_boolean(structure: tree.TreeDef, results: Sequence[Input]) -> None:
    if structure.kind is not None or results[0].type != Type((), dtypes.BOOL):
        got = structure if structure.kind else results[0].type
        raise TypeError(
            f"`while_loop` needs a `cond_fun` that returns one boolean scalar, got {got}.\n"
            "Compare a number, as in `x != 0`, and reduce an array with `.any()` or `.all()`."
        )


def converted(values: Sequence[Array], types: Sequence[Input]) -> list[Array]:
    """Convert values to these types. Only weak ones change, and they must fit."""
    for x, to in zip(values, types, strict=True):
        check_fits(x.with_weak(True), to.type.dtype)
    return [prim.convert(x, to.type.dtype) for x, to in zip(values, types, strict=True)]


def with_weakness(values: Sequence[Array], types: Sequence[Input]) -> list[Array]:
    return [x.with_weak(to.weak) for x, to in zip(values, types, strict=True)]


def run_in_python(arguments: Arguments) -> Any:
    """Make the call, which takes and gives arrays just as it would if it were traced."""
    results, structure = result_arrays(arguments, arguments.arrays())
    return structure.unflatten(results)


def call_in_python(operation: str, function: Function, *args: Any) -> Any:
    return run_in_python(Arguments(operation, function, args, {}))


def known_choice(choice: Array) -> int | None:
    """Return the choice, or None if Python cannot know it, as when it is batched by `vmap`."""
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


def scan_in_python(
    operation: str, f: Function, carry: Any, xs: Any, length: int, reverse: bool, names: Names
) -> tuple[Any, Any]:
    stacks, structure = tree.flatten(tree.map(to_array, xs))
    ys = []
    for step in reversed(range(length)) if reverse else range(length):
        row = structure.unflatten([row_of(x, step) for x in stacks])
        result = call_in_python(operation, f, carry, row)
        carry_of(tree.structure(result))
        carry = _next_carry(operation, carry, result[0], names)
        ys.append(result[1])
    return carry, tree.map(_stacked, *(reversed(ys) if reverse else ys))


def _stacked(*rows: Array) -> Array:
    """Stack the rows, of which the first may be weak, and so have another dtype than the rest."""
    dtype, weak = dtypes.promote((x.dtype, x.weak) for x in rows)
    parts = [prim.reshape(prim.convert(x, dtype), (1, *x.shape)) for x in rows]
    return prim.concatenate(parts, 0).with_weak(weak)


def while_in_python(
    operation: str, holds: Function, advance: Function, carry: Any, names: Names
) -> tuple[Any, bool]:
    """Return the carry after all the steps that Python can decide on, and whether that is all."""
    while True:
        test, structure = tree.flatten(call_in_python(operation, holds, carry))
        require_one_boolean(structure, [*map(like, test)])
        if not (goes_on := known_choice(test[0])):
            return tree.map(to_array, carry), goes_on is not None
        carry = _next_carry(operation, carry, call_in_python(operation, advance, carry), names)
