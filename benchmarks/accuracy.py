"""Prints the worst error that a search finds in each elementary or special function, in ulps.

Run it as `python -m benchmarks.accuracy`. `TRACER_CPU` names another processor to compile for, and
`TRACER_BACKEND=gpu` measures a GPU.
"""

import argparse
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tracer
import tracer.numpy as tnp
from benchmarks import special_references
from tracer import primitives
from tracer.backends.codegen import maths
from tracer.backends.codegen.builder import Kernel
from tracer.backends.codegen.host import Target, current_target
from tracer.backends.codegen.kernel_ir import POINTER, Module, check
from tracer.backends.runtime.native import Library, object_code
from tracer.core.dtypes import FLOAT32, FLOAT64, INT64, DType
from tracer.scipy import special

Numbers = NDArray[Any]
Function = Callable[..., Any]

WIDER: dict[DType, DType] = {FLOAT32: FLOAT64, FLOAT64: np.dtype(np.longdouble)}

_UNARY = "exp expm1 log log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
REFERENCES: dict[str, Callable[..., Numbers]] = {
    **{name: getattr(np, name) for name in _UNARY.split()},
    "erf": special_references.erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "logaddexp": np.logaddexp,
    "atan2": np.atan2,
    "pow": np.pow,
}
SPECIAL_REFERENCES: dict[str, Callable[..., Numbers]] = {
    name: getattr(special_references, name) for name in special_references.__all__
}
VARIANTS: dict[str, tuple[str, dict[str, float]]] = {
    "digamma": ("polygamma", {"order": 0}),
    "trigamma": ("polygamma", {"order": 1}),
    "gaussian": ("gaussian", {"scale": -0.5}),
}
"""The primitive and the parameters behind some of those names."""


def _power(exponent: int) -> tuple[Function, Function]:
    return lambda x: x**exponent, lambda x: np.pow(x, x.dtype.type(exponent))


def _log_expit(x: Numbers) -> Numbers:
    return np.where(x > 0, -np.log1p(np.exp(-x)), x - np.log1p(np.exp(x)))


_NUMPYS = "cbrt deg2rad exp2 hypot log2 log10 logaddexp2 rad2deg sqrt"
COMPOSED: dict[str, tuple[Function, Function]] = {
    **{name: (getattr(tnp, name), getattr(np, name)) for name in _NUMPYS.split()},
    **{f"x**{exponent}": _power(exponent) for exponent in (3, 4, 5, 6, 15, 99, -2, -4, -7, -16)},
    "sinc": (tnp.sinc, special_references.sinc),
    "i0": (special.i0, special_references.unscaled(special_references.i0e)),
    "i1": (special.i1, special_references.unscaled(special_references.i1e)),
    "log_expit": (special.log_expit, _log_expit),
    "entr": (special.entr, lambda x: np.where(x < 0, -np.inf, -special_references.xlogy(x, x))),
    "rel_entr": (special.rel_entr, special_references.rel_entr),
}
"""Functions of the vocabulary that are more than one primitive, each with its reference."""
_EXACT = REFERENCES | SPECIAL_REFERENCES | {name: pair[1] for name, pair in COMPOSED.items()}
_BINARY = (
    "atan2 floor_divide hypot log_ratio logaddexp logaddexp2 pow rel_entr remainder xlog1py xlogy"
)
_LANDMARKS = (0, 0.5, 1, 1.4616321449683622, 2, 3, 8)
"""Where some function is zero, or changes its formula."""


def build(
    name: str, operands: Sequence[Any], lanes: int, target: Target, **params: Any
) -> tuple[Module, DType]:
    """A loop `run(count, result, *operands)`, and its result's dtype. Scalars become constants."""
    module = Module(has_fma=target.has_fma, has_scaling=target.vector_bytes == 64)
    k = Kernel(module, "run", [INT64] + [POINTER] * (1 + len(operands)), exported=True)
    count, output, *places = k.parameters
    with k.loop(count) as i:
        values = [
            k.load(k.offset(place, i * lanes, x.itemsize), x.dtype, lanes)
            if x.ndim
            else k.constant(x.item(), x.dtype)
            for place, x in zip(places, operands, strict=True)
        ]
        result = maths.apply(k, name, values, **params)
        k.store(k.offset(output, i * lanes, result.dtype.itemsize), result)
    check(module)
    return module, result.dtype


def evaluate(name: str, *operands: Any, lanes: int | None = None, **params: Any) -> Numbers:
    """Compile one primitive, and run it over vectors of one length and NumPy scalars."""
    name, params = VARIANTS.get(name, (name, params))
    target = current_target()
    lanes = lanes or target.vector_bytes // operands[-1].itemsize
    module, dtype = build(name, operands, lanes, target, **params)
    library = Library(object_code(module, target), ["run"])
    size = max(x.size for x in operands)
    count = -(-size // lanes)
    arrays = [np.empty(count * lanes, dtype), *[np.resize(x, count * lanes) for x in operands]]
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (1 + len(arrays)))(library.address("run"))
    run(count, *[x.ctypes.data for x in arrays])
    return arrays[0][:size]


def special_values(dtype: DType) -> Numbers:
    """The ends of the range and the places where formulas change, with their neighbours."""
    info = np.finfo(dtype)
    edges = [info.smallest_subnormal, info.tiny, info.eps, 1 / info.eps, info.max]
    logarithms = [abs(np.log(x)) + shift for x in edges for shift in (0, np.log(2))]
    centres = np.array([*_LANDMARKS, np.pi / 2, np.pi, 1e22, *edges, *logarithms], dtype)
    with np.errstate(over="ignore"):
        sizes = np.concatenate([centres, np.nextafter(centres, np.inf), np.nextafter(centres, 0)])
    return np.concatenate([sizes, -sizes, [np.nan]], dtype=dtype)


def nearby(x: Numbers, random: np.random.Generator) -> Numbers:
    """A neighbour of each number, at any distance from one ulp to a few percent."""
    distances = 2 ** random.uniform(-np.finfo(x.dtype).nmant, -4, x.size)
    with np.errstate(all="ignore"):
        return (x * (1 + distances * random.normal(size=x.size))).astype(x.dtype)


def spread(dtype: DType, count: int, random: np.random.Generator) -> Numbers:
    """About `count` shuffled numbers: any bits at all, the usual ranges, and the delicate ones."""
    share = count // 12
    reach = -1.02 * np.log(np.finfo(dtype).smallest_subnormal)
    signs = random.choice([-1, 1], share)
    edges = special_values(dtype)
    edges = edges[abs(edges) < 1e20]
    groups = [
        np.frombuffer(random.bytes(share * dtype.itemsize), dtype),
        *[random.uniform(-end, end, share) for end in (1, 2, 8, reach)],
        signs * 2 ** random.uniform(-30, 60, share),
        signs + random.normal(size=share) * 2 ** random.uniform(-50, 0, share),
        np.round(2 ** random.uniform(0, 44, share)) * (np.pi / 2),
        nearby(random.choice(edges, share), random),
        nearby(random.integers(-180, 180, share).astype(dtype), random),
        signs * np.finfo(dtype).tiny * 2 ** random.uniform(-np.finfo(dtype).nmant, 4, share),
        random.uniform(-30, 30, share),
    ]
    return random.permutation(np.concatenate(groups, dtype=dtype))


def arguments(name: str, dtype: DType, count: int) -> list[Numbers]:
    random = np.random.default_rng(0)
    special, x = special_values(dtype), spread(dtype, count, random)
    if name not in _BINARY.split():
        return [np.concatenate([special, x])]
    y = spread(dtype, count, random)
    with np.errstate(all="ignore"):
        if name == "pow":  # Most random powers overflow or vanish, so half are aimed in range.
            reach = np.log(np.finfo(dtype).max)
            y[::2] = random.uniform(-reach, reach, y[::2].size) / np.log(abs(x[::2]))
            y[::4] = np.round(y[::4])
        if name == "logaddexp":
            y[::2] = 0
        if name in ("hypot", "logaddexp2", "rel_entr"):
            y[::2] = nearby(x[::2], random)
        if name in ("log_ratio", "rel_entr"):
            special, x, y = abs(special), abs(x), abs(y)
    pairs = np.meshgrid(special, special)
    return [np.concatenate([pair.ravel(), rest]) for pair, rest in zip(pairs, (x, y), strict=True)]


def _greater_term(name: str, exact: Numbers, x: Numbers, *others: Numbers) -> Numbers:
    """Some functions are sums of two terms, which cancel at the function's zeros."""
    first: Any = 0
    if name in ("logaddexp", "logaddexp2"):
        first = np.minimum(np.maximum(x, *others), 0)
    if name in ("gammaln", "digamma") and x.dtype == FLOAT64:
        mirrored = _EXACT[name](1 - np.minimum(x, 0).astype(exact.dtype))
        first = np.where(x < -0.25, mirrored if name == "digamma" else -mirrored, 0)
    return np.fmax(abs(first), abs(exact - first))


def errors(name: str, operands: Sequence[Numbers], result: Numbers) -> Numbers:
    """In ulps of the true value. A wrong NaN, infinity or sign of zero counts as infinite."""
    dtype = result.dtype
    with np.errstate(all="ignore"):
        exact = _EXACT[name](*[x.astype(WIDER[dtype]) for x in operands])
        rounded = exact.astype(dtype)
        size = np.maximum(abs(rounded), _greater_term(name, exact, *operands).astype(dtype))
        ulp = np.spacing(np.minimum(size, np.nextafter(np.finfo(dtype).max, 0)))
        error = np.nan_to_num(abs(result - exact) / ulp, nan=np.inf, posinf=np.inf)
    error[(result == rounded) & np.isinf(result) | np.isnan(result) & np.isnan(exact)] = 0
    error[(result == 0) & (size == 0) & (np.signbit(result) != np.signbit(rounded))] = np.inf
    return error


def worst_error(name: str, dtype: DType, count: int) -> tuple[float, list[float]]:
    """The greatest error over about `count` arguments, and the arguments that give it."""
    operands = arguments(name, dtype, count)
    error = errors(name, operands, evaluate(name, *operands))
    return float(error.max()), [float(x[error.argmax()]) for x in operands]


def compiled(name: str) -> Function:
    """The function under `jit`, on the default device."""
    if name in COMPOSED:
        return tracer.jit(COMPOSED[name][0])
    primitive, params = VARIANTS.get(name, (name, {}))
    return tracer.jit(functools.partial(getattr(primitives, primitive), **params))


def search(name: str, dtype: DType, count: int, rounds: int = 2) -> tuple[float, list[float]]:
    """Like `worst_error` under `jit`, with more rounds near the worst arguments of the last."""
    function, random = compiled(name), np.random.default_rng(1)
    operands, found = arguments(name, dtype, count), []
    for _ in range(1 + rounds):
        error = errors(name, operands, np.asarray(function(*operands)))
        found.append((float(error.max()), [float(x[error.argmax()]) for x in operands]))
        worst = np.resize(np.argsort(error)[-100:], error.size)
        operands = [nearby(x[worst], random) for x in operands]
    return max(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(_EXACT), help="by default, all")
    parser.add_argument("--count", type=int, default=200_000, help="arguments in each round")
    options = parser.parse_args()
    place = current_target().name if tracer.default_backend() == "cpu" else "GPU"
    print(f"{place:12}{'float32':>7}{'':33}{'float64':>7}")
    for name in options.names:
        row = f"{name:12}"
        for dtype in WIDER:
            error, where = search(name, dtype, options.count)
            row += f"{error:7.2f} at {', '.join(f'{x:.6g}' for x in where):29}"
        print(row.rstrip(), flush=True)


if __name__ == "__main__":
    main()
