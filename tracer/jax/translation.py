"""Translating a jaxpr: `RULES` has a function of our arrays for each primitive of JAX's.

A rule takes `(*operands, **params)`, and leaves the dtypes of its results to `run`. A typed key is
one uint64 with the bytes of its two words, so that it moves like any number. A primitive with no
rule is traced through the Python function by which JAX lowers it, if there is one.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax.extend import core

from tracer import lax
from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.control_flow import builders
from tracer.core.array import Array, Concrete
from tracer.core.dtypes import INT64, SUPPORTED, UINT32, UINT64
from tracer.core.graph import Type
from tracer.jax import callbacks
from tracer.random.keys import Words, encipher

Rule = Callable[..., Any]

_MOST_REFLECTORS = 64
"""For more, LAPACK's blocked algorithm gains more than staying in our program does."""
_TRACED_LOWERING = "lower_fun.<locals>.f_lowered"


class UnsupportedError(NotImplementedError):
    """An equation has no translation. The message says which and why."""

    def __init__(self, message: str, position: int = 0) -> None:
        super().__init__(message)
        self.position = position
        """This is the place, in the outermost jaxpr, of the equation that is or holds it."""


def type_of(aval: Any) -> Type:
    dtype = getattr(aval, "dtype", None)
    if str(dtype) == "key<fry>":
        return Type(aval.shape, UINT64)
    if type(aval) is not jax.core.ShapedArray or dtype not in SUPPORTED:
        raise UnsupportedError(f"tracer has no type for {aval}")
    return Type(aval.shape, dtype)


def constant(value: Any, aval: Any) -> Array:
    shape, dtype = type_of(aval)
    if dtype != aval.dtype:
        with jax.ensure_compile_time_eval():
            value = np.ascontiguousarray(jax.random.key_data(value)).view(UINT64)
    return Concrete(np.array(value, dtype).reshape(shape))


def run(eqns: Sequence[Any], values: dict[Any, Array], outputs: Sequence[Any]) -> list[Array]:
    """Apply the equations to the `values` of their free variables, and return the `outputs`."""

    def read(atom: Any) -> Array:
        return constant(atom.val, atom.aval) if type(atom) is core.Literal else values[atom]

    for position, eqn in enumerate(eqns):
        try:
            types = [type_of(var.aval) for var in eqn.outvars]
            results = _results(eqn, list(map(read, eqn.invars)), types)
            for var, x, (shape, dtype) in zip(eqn.outvars, results, types, strict=True):
                x = x if x.dtype == dtype else prim.convert(x, dtype)
                values[var] = (x if x.shape == shape else prim.broadcast_to(x, shape)).with_weak(
                    False
                )
        except UnsupportedError as error:
            error.position = position
            raise
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise UnsupportedError(f"`{eqn.primitive}` failed: {reason}", position) from error
    return list(map(read, outputs))


def call(closed: Any, *operands: Array) -> list[Array]:
    """Apply a jaxpr, closed or not."""
    jaxpr, consts = (closed.jaxpr, closed.consts) if hasattr(closed, "consts") else (closed, ())
    values = {var: constant(x, var.aval) for var, x in zip(jaxpr.constvars, consts, strict=True)}
    return run(jaxpr.eqns, values | dict(zip(jaxpr.invars, operands, strict=True)), jaxpr.outvars)


def _results(eqn: Any, operands: list[Array], types: list[Type]) -> Sequence[Array]:
    name = eqn.primitive.name
    if name in callbacks.FUNCTIONS:
        if any(type_of(x.aval).dtype != x.aval.dtype for x in (*eqn.invars, *eqn.outvars)):
            raise UnsupportedError("a callback takes or gives a typed key")
        return callbacks.call(eqn, operands, types)
    if (rule := RULES.get(name)) is None or not _is_jaxs_own(eqn.primitive):
        return _as_lowered(eqn, operands)
    if not eqn.effects and not any(type.size for type in types):
        return list(map(prim.zeros, types))
    params = {key: value for key, value in eqn.params.items() if key not in _HINTS}
    # An equation remembers how its generator was configured.
    with eqn.ctx.manager if name.startswith("random_") else nullcontext():
        result = rule(*operands, **params)
    return result if eqn.primitive.multiple_results else [result]


@functools.cache
def _is_jaxs_own(primitive: Any) -> bool:
    """Tell a primitive of JAX's from a library's that has the same name."""
    rules = primitive.impl, primitive.abstract_eval
    modules = [getattr(getattr(x, "func", x), "__module__", "") or "" for x in rules]
    return all(module.startswith("jax.") for module in modules)


def _as_lowered(eqn: Any, operands: list[Array]) -> list[Array]:
    primitive = eqn.primitive
    tables = mlir._platform_specific_lowerings["cpu"], mlir._lowerings
    rules = [table[primitive].rule for table in tables if primitive in table]
    rule = next((x for x in rules if getattr(x, "__qualname__", "") == _TRACED_LOWERING), None)
    if rule is None:
        raise UnsupportedError(f"tracer has no rule for `{primitive}`")
    function = inspect.getclosurevars(rule).nonlocals["fun"]
    with eqn.ctx.manager:
        traced = jax.make_jaxpr(lambda *xs: function(*xs, **eqn.params))
        return call(traced(*[var.aval for var in eqn.invars]), *operands)


# Control flow


def _scan(*operands: Array, jaxpr: Any, num_consts: int, num_carry: int, **how: Any) -> list[Array]:
    consts, rest = operands[:num_consts], operands[num_consts:]

    def step(carry: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
        results = call(jaxpr, *consts, *carry, *x)
        return results[:num_carry], results[num_carry:]

    parts = list(rest[:num_carry]), list(rest[num_carry:])
    carry, ys = builders.scan(step, *parts, how["length"], how["reverse"])
    return [*carry, *ys]


def _while(
    *operands: Array, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> Any:
    """Run a loop. Under `vmap` the test has many elements, and a finished one keeps its carry."""
    first = cond_nconsts + body_nconsts
    is_batched = bool(cond_jaxpr.out_avals[0].shape)
    if is_batched and cond_jaxpr.effects:
        raise UnsupportedError("a batched loop's test has effects")

    def test(carry: list[Array]) -> Array:
        return call(cond_jaxpr, *operands[:cond_nconsts], *carry)[0]

    def body(carry: list[Array]) -> list[Array]:
        return call(body_jaxpr, *operands[cond_nconsts:first], *carry)

    def masked(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        active, old = state
        masks = [prim.broadcast(active, x.shape, range(active.ndim)) for x in old]
        new = list(map(prim.select, masks, body(old), old))
        return test(new), new

    start = list(operands[first:])
    if not is_batched:
        return builders.while_loop(test, body, start)
    return builders.while_loop(lambda state: tnp.any(state[0]), masked, (test(start), start))[1]


def _cond(index: Array, *operands: Array, branches: Any, branches_platforms: Any = None) -> Any:
    if branches_platforms:
        chosen = branches[_platform_index(branches_platforms)]
        return call(chosen, *operands)
    place = prim.minimum(prim.maximum(prim.convert(index, INT64), 0), len(branches) - 1)
    return builders.cond(place, [functools.partial(call, x, *operands) for x in branches])


def _platform_index(platforms: Sequence[Sequence[str] | None]) -> int:
    return next(n for n, names in enumerate(platforms) if names is None or "cpu" in names)


def _calling(key: str) -> Rule:
    return lambda *operands, **params: call(params[key], *operands)


# Arithmetic in which XLA differs from NumPy


def _div(x: Array, y: Array) -> Array:
    if x.dtype.kind not in "iu":
        return prim.div(x, y)
    return prim.select(y == 0, ~prim.zeros(x.type), lax.div(x, y))


def _rem(x: Array, y: Array) -> Array:
    return tnp.fmod(x, y) if x.dtype.kind == "f" else prim.select(y == 0, x, tnp.fmod(x, y))


def _convert(x: Array, new_dtype: Any) -> Array:
    """Convert as XLA does, where a float beyond an integer's range gives its end, and NaN 0."""
    if x.dtype.kind == "c" and new_dtype.kind not in "cb":
        x = prim.real(x)
    if x.dtype.kind != "f" or new_dtype.kind not in "iu":
        return prim.convert(x, new_dtype)
    limits = np.iinfo(new_dtype)
    is_high = x >= float(limits.max + 1)
    inside = prim.select(is_high | (x != x), 0, prim.maximum(x, float(limits.min)))
    return prim.select(is_high, limits.max, prim.convert(inside, new_dtype))


def _in_total_order(compare: Rule) -> Rule:
    """Compare floats by their bits, so that -0.0 is less than 0.0, and NaN lies beyond infinity."""

    def rank(x: Array) -> Array:
        if x.dtype.kind != "f":
            return x
        bits = prim.bitcast(x, np.dtype(f"i{x.dtype.itemsize}"))
        return prim.select(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)

    return lambda x, y: compare(rank(x), rank(y))


def _pow(x: Array, y: Array) -> Array:
    return tnp.power(x, prim.convert(y, x.dtype))


def _multiply(x: Array, y: Array, out_dtype: Any = None) -> Array:
    return tnp.multiply(*[prim.convert(z, out_dtype or x.dtype) for z in (x, y)])


def _select(which: Array, *cases: Array) -> Array:
    if which.dtype.kind == "b" and len(cases) == 2:
        return prim.select(which, cases[1], cases[0])
    return lax.select_n(which, *cases)


def _dot(x: Array, y: Array, dimension_numbers: Any, preferred_element_type: Any) -> Array:
    dtype = np.result_type(x.dtype, y.dtype, preferred_element_type or x.dtype)
    return lax.dot_general(prim.convert(x, dtype), prim.convert(y, dtype), dimension_numbers)


# Indexing, which clamps or drops what is out of range


def _starts(indices: Sequence[Array]) -> list[Array]:
    return [x if x.dtype.kind == "u" else prim.maximum(x, 0) for x in indices]


def _gather(
    x: Array, indices: Array, dimension_numbers: Any, mode: Any, fill_value: Any, **params: Any
) -> Array:
    fill = {"FILL_OR_DROP": fill_value, "ONE_HOT": 0}.get(mode.name)
    if fill is not None and x.dtype == UINT64 and hasattr(fill, "dtype"):
        fill = constant(fill, jax.typeof(fill))
    rule = "fill" if mode.name in ("FILL_OR_DROP", "ONE_HOT") else "clip"
    return lax.gather(x, indices, dimension_numbers, **params, mode=rule, fill_value=fill)


def _scattering(function: Rule) -> Rule:
    def rule(
        *operands: Array, mode: Any, update_jaxpr: Any, update_consts: Any, **params: Any
    ) -> Any:
        if (
            function is lax.scatter
            and update_jaxpr
            and update_jaxpr.outvars != update_jaxpr.invars[1:]
        ):
            raise UnsupportedError("a scatter applies a function")
        return function(*operands, **params, mode="clip" if mode.name == "CLIP" else "drop")

    return rule


# Reductions


def _reducing_windows(combine: Rule) -> Rule:
    def rule(x: Array, **params: Any) -> Array:
        neutral = {lax.max: -math.inf, lax.min: math.inf}.get(combine, 0)
        return lax.reduce_window(x, neutral, combine, **params)

    return rule


def _reduce(*operands: Array, jaxpr: Any, dimensions: Any, computation: Any) -> Any:
    arrays, starts = list(operands[: len(operands) // 2]), list(operands[len(operands) // 2 :])
    return lax.reduce(arrays, starts, lambda xs, ys: call(jaxpr, *xs, *ys), dimensions)


def _first_extremes(x: Array, select_prim: Any, **windows: Any) -> Any:
    """Return the row-major position of each window's first extreme."""
    widths, strides = windows["window_dimensions"], windows["window_strides"]
    if {*windows.get("base_dilation", ()), *windows.get("window_dilation", ())} - {1}:
        raise UnsupportedError("a pooling window is dilated")
    sign = 1 if select_prim.name == "ge" else -1
    numbers = prim.reshape(prim.iota(x.size, INT64), x.shape)
    amounts = [(*pair, 0) for pair in windows["padding"]]
    padded = lax.pad(x * sign, -math.inf, amounts), lax.pad(numbers, x.size, amounts)
    best: Any = None
    for tap in np.ndindex(*widths):
        ends = [n - width + 1 + t for n, width, t in zip(padded[0].shape, widths, tap, strict=True)]
        value, number = (lax.slice(y, tap, ends, strides) for y in padded)
        if best is not None:
            stays = ((best[0] >= value) | (number == x.size)) & (best[1] != x.size)
            value, number = prim.select(stays, best[0], value), prim.select(stays, best[1], number)
        best = value, number
    return best[1]


def _select_and_scatter_add(source: Array, x: Array, **params: Any) -> Array:
    chosen = _first_extremes(x, **params)
    return prim.reshape(tnp.zeros(x.size, x.dtype).at[chosen].add(source, mode="drop"), x.shape)


def _select_and_gather_add(tangents: Array, x: Array, **params: Any) -> Any:
    chosen = _first_extremes(x, **params)
    return tnp.ravel(tangents).at[chosen].get(mode="fill", fill_value=0)


# Random numbers


def _words(keys: Array) -> Words:
    return Words(*reversed(Words.halves(keys)))


def _keys(words: Words) -> Array:
    return Words(words.low, words.high).joined()


def _children(keys: Array, shape: tuple[int, ...]) -> Words:
    if not jax.config.jax_threefry_partitionable:
        raise UnsupportedError("tracer has only the partitionable Threefry generator")
    return _words(prim.reshape(keys, keys.shape + (1,) * len(shape))).children(shape)


def _random_bits(keys: Array, bit_width: int, shape: tuple[int, ...]) -> Array:
    words = _children(keys, shape)
    return words.joined() if bit_width == 64 else words.high ^ words.low


def _random_seed(seeds: Array, impl: Any) -> Array:
    narrow = prim.convert(seeds, UINT32) if seeds.dtype.itemsize < 8 else seeds
    return _keys(Words.halves(prim.convert(narrow, UINT64)))


# Linear algebra, whose options must have the values that our functions stand for


def _without(function: Rule, **fixed: Any) -> Rule:
    def rule(*operands: Array, **params: Any) -> Any:
        for key, value in fixed.items():
            if params.pop(key, value) != value:
                raise UnsupportedError(f"tracer's `{function.__name__}` has no `{key}`")
        return function(*operands, **params)

    return rule


def _householder(a: Array) -> tuple[Array, Array]:
    """Do as LAPACK's `geqrf` does: leave R on and above the diagonal, and the reflectors below."""
    rows, columns = a.shape[-2:]
    if a.dtype.kind == "c" or min(rows, columns) > _MOST_REFLECTORS:
        raise UnsupportedError("tracer has `geqrf` only for small real matrices")
    down, across = prim.iota(rows, INT64)[:, None], prim.iota(columns, INT64)

    def reflect(x: Array, k: Array) -> tuple[Array, Array]:
        column = lax.dynamic_slice_in_dim(x, k, 1, -1, mode="clip")
        head = lax.dynamic_slice_in_dim(column, k, 1, -2, mode="clip")
        tail = tnp.where(down > k, column, 0)
        rest = tnp.linalg.norm(tail, axis=-2, keepdims=True)
        size = tnp.where(rest == 0, head, -tnp.copysign(tnp.hypot(head, rest), head))
        scale = tnp.where(rest == 0, 0, (size - head) / size)
        v = tnp.where(down == k, 1, tnp.where(rest == 0, 0, tail / (head - size)))
        reflected = x - v * (scale * (v.mT @ x))
        packed = tnp.where(down < k, column, tnp.where(down == k, size, v))
        x = tnp.where(across < k, x, tnp.where(across == k, packed, reflected))
        return x, scale[..., 0, 0]

    count = min(rows, columns)
    x, scales = builders.scan(reflect, a, prim.iota(count, INT64), count, False)
    return x, tnp.moveaxis(scales, 0, -1)


def _svd(x: Array, **params: Any) -> Any:
    found = _without(lax.linalg.svd, subset_by_index=None)(x, **params)
    return [found] if isinstance(found, Array) else (found[1], found[0], found[2])


_HINTS = {"accuracy", "algorithm", "implementation", "out_sharding", "precision", "sharding"}
_HINTS |= {"use_magma", "weak_type"}
"""These parameters do not bear on the values that one CPU gives."""

_SAME_NAMES = """
    abs acos acosh add asin asinh atan atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type
    broadcast_in_dim cbrt ceil clamp clz complex conv_general_dilated cos cosh cumlogsumexp cummax
    cummin cumprod cumsum digamma eq erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac imag
    integer_pow is_finite le lgamma log log1p logistic lt max min ne neg nextafter pad
    population_count real reduce_and reduce_max reduce_min reduce_or reduce_precision reduce_prod
    reduce_sum reduce_xor reshape rev round rsqrt shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh slice split sqrt square squeeze sub tan tanh tile top_k
    transpose unstack zeta
"""
RULES: dict[str, Rule] = {
    **{name: getattr(lax, name) for name in _SAME_NAMES.split()},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "not", "or", "xor")},
    **dict.fromkeys(("copy", "name", "random_clone", "stop_gradient"), lambda x, **_: x),
    **dict.fromkeys(("empty", "empty2"), lambda **_: prim.full((), 0, INT64)),
    **{f"{name}_to": _in_total_order(getattr(lax, name)) for name in ("eq", "le", "lt")},
    "add_any": lax.add,
    "argmax": lambda x, axes, index_dtype: tnp.argmax(x, *axes),
    "argmin": lambda x, axes, index_dtype: tnp.argmin(x, *axes),
    "concatenate": lambda *xs, dimension: prim.concatenate(xs, dimension),
    "conj": lambda x, input_dtype: tnp.conj(x),
    "convert_element_type": _convert,
    "device_put": lambda *xs, **_: xs,
    "div": _div,
    "dot_general": _dot,
    "dynamic_slice": lambda x, *starts, slice_sizes: lax.dynamic_slice(
        x, _starts(starts), slice_sizes, mode="clip"
    ),
    "dynamic_update_slice": lambda x, update, *starts: lax.dynamic_update_slice(
        x, update, _starts(starts), mode="clip"
    ),
    "fft": lambda x, fft_type, fft_lengths: lax.fft(x, fft_type.name, fft_lengths),
    "gather": _gather,
    "iota": lambda dtype, shape, dimension: lax.broadcasted_iota(dtype, shape, dimension),
    "mul": _multiply,
    "optimization_barrier": lambda *xs: lax.optimization_barrier(xs),
    "platform_index": lambda platforms: prim.full((), _platform_index(platforms), INT64),
    "pow": _pow,
    "reduce": _reduce,
    "reduce_window_max": _reducing_windows(lax.max),
    "reduce_window_min": _reducing_windows(lax.min),
    "reduce_window_sum": _reducing_windows(lax.add),
    "regularized_incomplete_beta": lax.betainc,
    "rem": _rem,
    "scatter": _scattering(lax.scatter),
    **{
        f"scatter-{how}": _scattering(getattr(lax, f"scatter_{how}"))
        for how in ("add", "sub", "mul", "min", "max")
    },
    "select_and_gather_add": _select_and_gather_add,
    "select_and_scatter_add": _select_and_scatter_add,
    "select_n": _select,
    "sort": lambda *xs, dimension, is_stable, num_keys: lax.sort(xs, dimension, True, num_keys),
    "stack": lambda *xs, axis: tnp.stack(xs, axis),
    # Control flow and calls
    "closed_call": _calling("call_jaxpr"),
    "cond": _cond,
    "custom_jvp_call": _calling("call_jaxpr"),
    "custom_vjp_call": _calling("call_jaxpr"),
    "jit": _calling("jaxpr"),
    "remat2": _calling("jaxpr"),
    "scan": _scan,
    "while": _while,
    # Random numbers
    "random_bits": _random_bits,
    "random_fold_in": lambda keys, data: _keys(_words(keys).child(data)),
    "random_seed": _random_seed,
    "random_split": lambda keys, shape: _keys(_children(keys, shape)),
    "random_unwrap": lambda keys: _words(keys).stacked(),
    "random_wrap": lambda x, impl: _keys(Words(x[..., 0], x[..., 1])),
    "threefry2x32": lambda a, b, x, y: encipher(Words(a, b), Words(x, y)),
    # Linear algebra
    "cholesky": functools.partial(lax.linalg.cholesky, symmetrize_input=False),
    "eigh": _without(
        functools.update_wrapper(
            functools.partial(lax.linalg.eigh, symmetrize_input=False), lax.linalg.eigh
        ),
        subset_by_index=None,
    ),
    "geqrf": _householder,
    "lu": lax.linalg.lu,
    "lu_pivots_to_permutation": lax.linalg.lu_pivots_to_permutation,
    "qr": _without(lax.linalg.qr, pivoting=False),
    "svd": _svd,
    "triangular_solve": lax.linalg.triangular_solve,
    "tridiagonal_solve": _without(lax.linalg.tridiagonal_solve, perturb_singular=False),
}
