"""Implicit differentiation: the derivative of a solution comes from its equation, not its solver.

    A(p) x = b        dx = solve(A, db - dA x)
    f(x, p) = 0       dx = -solve(df/dx, df/dp dp)

`linear_solve` holds the graphs of a product and of its solvers. Each takes the operands that they
share and then a vector, which is the leaves of a tree. A solver may give further results, `aux`.
"""

from collections.abc import Sequence
from typing import Any

from tracer import primitives as prim
from tracer.autodiff.api import jvp, linearize, matching_leaves
from tracer.autodiff.closures import apply_transpose, closure_convert, linear_transpose
from tracer.autodiff.custom import custom_jvp
from tracer.autodiff.jvp import JvpResult, Tangents, push_forward, with_zeros
from tracer.autodiff.partial_eval import Flagged
from tracer.autodiff.transpose import Cotangents
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.context import entry_point
from tracer.core.dtypes import is_inexact
from tracer.core.errors import DTypeError
from tracer.core.graph import Graph, Type, Var, map_subgraphs
from tracer.core.tracing import apply, build_graph, current_trace, to_array
from tracer.eager.interning import without_data
from tracer.primitives.cotangent import Cotangent
from tracer.transforms.arguments import Arguments, Function, require_callable
from tracer.transforms.staging import Staged, call_primitive, held_types, stage
from tracer.transforms.vmap import batch_wholly, ensure_batched


def _float_leaves(transform: str, name: str, value: Any) -> Any:
    """Return a tree of floats as arrays, none of which is weak."""
    arrays = tree.map(lambda leaf: to_array(leaf).with_weak(False), value)
    if types := [x.type for x in tree.leaves(arrays) if not is_inexact(x.dtype)]:
        raise DTypeError(
            f"`{transform}` needs floats in `{name}`, got {types[0]}.\nUse `.astype(float)`."
        )
    return arrays


def _like(role: str, given: Any, model: Any, name: str) -> Any:
    """Return a tree that a user's function gave, which must be like `model`."""
    leaves, structure = tree.flatten(model)
    names = [name + path for path in tree.leaf_paths(structure)]
    found = matching_leaves(role, given, structure, [x.type for x in leaves], names)
    return structure.unflatten([x.with_weak(False) for x in found])


@entry_point
def custom_linear_solve(
    matvec: Function,
    b: Any,
    solve: Function,
    transpose_solve: Function | None = None,
    symmetric: bool = False,
    has_aux: bool = False,
) -> Any:
    """Return `solve(matvec, b)`, with the derivatives of the exact `x` for which `matvec(x) == b`.

    Those reach `b` and whatever the linear `matvec` closes over. Unless that is `symmetric`,
    reverse mode needs `transpose_solve(vecmat, b)`. With `has_aux`, the solvers give `(x, aux)`.
    """
    require_callable("custom_linear_solve", matvec)
    require_callable("custom_linear_solve", solve)
    b = _float_leaves("custom_linear_solve", "b", b)

    def solving(solver: Function, product: Function, vector: Any) -> tuple[Any, Any]:
        x, aux = solver(product, vector) if has_aux else (solver(product, vector), None)
        return _like("solution", x, b, "b"), aux

    if current_trace() is None:
        x, aux = solving(solve, matvec, b)
        return (x, aux) if has_aux else x

    def transposed(vector: Any) -> Any:
        if symmetric:
            return solving(transpose_solve or solve, matvec, vector)
        assert transpose_solve is not None
        vecmat = linear_transpose(matvec, b)
        return solving(transpose_solve, lambda y: vecmat(y)[0], vector)

    functions = [lambda x: _like("product", matvec(x), b, "b"), lambda y: solving(solve, matvec, y)]
    functions += [transposed] if transpose_solve else []
    staged = [stage(Arguments("custom_linear_solve", f, (b,), {})) for f in functions]
    (product, *solvers), shared = _sharing(staged, len(tree.leaves(b)))
    params = {"matvec": product, "solvers": tuple(solvers), "symmetric": bool(symmetric)}
    x, aux = staged[1].results(apply(_linear_solve, [*shared, *tree.leaves(b)], params))
    return (x, aux) if has_aux else x


def _sharing(staged: Sequence[Staged], count: int) -> tuple[list[Graph], list[Array]]:
    """Return graphs that take the captures of all before their `count` arguments, and those."""
    bodies = [without_data(each.graph) for each in staged]
    shared = [
        x for each, (_, data) in zip(staged, bodies, strict=True) for x in each.captures + data
    ]
    graphs, start = [], 0
    for graph, _ in bodies:
        inputs, own = [Var(x.type) for x in shared], graph.inputs[count:]
        inputs[start : start + len(own)] = own
        graphs.append(Graph([*inputs, *graph.inputs[:count]], graph.nodes, graph.outputs))
        start += len(own)
    return graphs, shared


def _jvp(primals: Sequence[Array], tangents: Tangents, **params: Any) -> JvpResult:
    matvec, results = params["matvec"], apply(_linear_solve, primals, params)
    count = len(matvec.outputs)
    first = len(primals) - count
    shared, slopes = primals[:first], list(tangents[first:])
    seeds = [*tangents[:first], *[None] * count]
    for index, change in enumerate(push_forward(matvec, [*shared, *results[:count]], seeds)[1]):
        if change is not None:
            slope = slopes[index]
            slopes[index] = prim.neg(change) if slope is None else prim.sub(slope, change)
    if any(slope is not None for slope in slopes):
        right_side = with_zeros(slopes, matvec.output_types)
        slopes[:] = apply(_linear_solve, [*shared, *right_side], params)[:count]
    return results, [*slopes, *[None] * (len(results) - count)]


def _transpose(
    cotangents: Cotangents,
    operands: Sequence[Any],
    matvec: Graph,
    solvers: tuple[Graph, ...],
    symmetric: bool,
) -> Cotangents:
    if len(solvers) == 1 and not symmetric:
        raise TypeError(
            "Reverse mode through `custom_linear_solve` has to solve the transposed system.\n"
            "Pass `transpose_solve`, or `symmetric=True`."
        )
    types = matvec.output_types
    first = len(operands) - len(types)
    if any(isinstance(x, Type) for x in operands[:first]):
        raise TypeError("A solution is linear in `b`, but not in what `matvec` closes over.")

    def vecmat(*inputs: Array) -> list[Array]:
        return apply_transpose(matvec, [*inputs[:first], *types], inputs[first:])

    product = matvec
    if not symmetric:
        product = matvec.derive("vecmat", lambda: build_graph(vecmat, matvec.input_types))
    seeds = with_zeros([x.applied() if x else None for x in cotangents[: len(types)]], types)
    params = {"matvec": product, "solvers": solvers[::-1], "symmetric": symmetric}
    found = apply(_linear_solve, [*operands[:first], *seeds], params)
    return [*[None] * first, *map(Cotangent, found[: len(types)])]


def _batch(operands: Sequence[Array], batched: Sequence[bool], **params: Any) -> Flagged:
    """Give each example a right-hand side of its own, and batch the product and the solvers."""
    size, count = operands[batched.index(True)].shape[0], len(params["matvec"].outputs)
    first = len(operands) - count
    flags = (*batched[:first], *[True] * count)
    sides = [ensure_batched(x, flag, size) for x, flag in zip(operands, batched, strict=True)]
    graphs = map_subgraphs(lambda graph: batch_wholly(graph, size, flags), params)
    results = apply(_linear_solve, [*operands[:first], *sides[first:]], graphs)
    return results, (True,) * len(results)


_linear_solve = call_primitive(
    "linear_solve",
    lambda solvers, **_: solvers[0],
    lambda *operands, solvers, **_: held_types(*operands, graph=solvers[0]),
    jvp=_jvp,
    batch=_batch,
    transpose=_transpose,
)


@entry_point
def custom_root(
    f: Function, initial_guess: Any, solve: Function, tangent_solve: Function, has_aux: bool = False
) -> Any:
    """Return `solve(f, initial_guess)`, with the derivatives of the exact root of `f`.

    Those reach whatever `f` closes over. `tangent_solve(g, y)` gives the `x` for which the linear
    `g(x)` is `y`. With `has_aux`, `solve` gives `(root, aux)`.
    """
    for function in f, solve, tangent_solve:
        require_callable("custom_root", function)
    guess = _float_leaves("custom_root", "initial_guess", initial_guess)

    def solved(start: Any) -> tuple[Any, Any]:
        x, aux = solve(f, start) if has_aux else (solve(f, start), None)
        return _like("root", x, guess, "initial_guess"), aux

    if current_trace() is None:
        x, aux = solved(guess)
    else:
        solver, values = closure_convert(solved, guess)
        x, aux = solver(*tree.map(prim.stop_gradient, (guess, *values)))
        x = _as_root(lambda y: _like("value", f(y), guess, "initial_guess"), tangent_solve, x)
    return (x, aux) if has_aux else x


def _as_root(f: Function, tangent_solve: Function, solution: Any) -> Any:
    """Return `solution`, with the derivative that keeps `f` of it at zero."""
    residual, parameters = closure_convert(f, solution)
    # A derivative of the rule may reach what `tangent_solve` closes over, so those are arguments.
    invert, others = closure_convert(
        lambda x, y: tangent_solve(linearize(f, x)[1], y), solution, solution
    )

    @custom_jvp
    def root(x: Any, parameters: list[Array], others: list[Array]) -> Any:
        return x

    @root.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Any, Any]:
        x = root(*primals)
        change = jvp(lambda values: residual(x, *values), (primals[1],), (tangents[1],))[1]
        return x, tree.map(prim.neg, invert(x, change, *primals[2]))

    return root(solution, parameters, others)
