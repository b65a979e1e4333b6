"""Prints the worst error that a search finds in each elementary or special function, in ulps.

Run it as `python -m benchmarks.accuracy`. `TRACER_CPU` names another processor to compile for.
"""

import argparse
import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import special_references
from tracer.backends import maths
from tracer.backends.builder import Kernel
from tracer.backends.cpu.native import Library, object_code
from tracer.backends.cpu.target import Target, current_target
from tracer.backends.kernel import POINTER, Module, check
from tracer.core.dtypes import FLOAT32, FLOAT64, INT64, DType

Numbers = NDArray[Any]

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
_BINARY = "atan2 logaddexp pow floor_divide remainder xlogy xlog1py log_ratio"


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
    centres = np.array([0, 0.5, 1, 2, 3, np.pi / 2, np.pi, 1e22, *edges, *logarithms], dtype)
    with np.errstate(over="ignore"):
        sizes = np.concatenate([centres, np.nextafter(centres, np.inf), np.nextafter(centres, 0)])
    return np.concatenate([sizes, -sizes, [np.nan]], dtype=dtype)


def spread(dtype: DType, count: int, random: np.random.Generator) -> Numbers:
    """About `count` shuffled numbers: any bits at all, the usual ranges, and the delicate ones."""
    share = count // 8
    reach = -1.02 * np.log(np.finfo(dtype).smallest_subnormal)
    signs = random.choice([-1, 1], share)
    groups = [
        np.frombuffer(random.bytes(share * dtype.itemsize), dtype),
        *[random.uniform(-end, end, share) for end in (1, 2, 8, reach)],
        signs * 2 ** random.uniform(-30, 60, share),
        signs + random.normal(size=share) * 2 ** random.uniform(-50, 0, share),
        np.round(2 ** random.uniform(0, 44, share)) * (np.pi / 2),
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
        if name == "log_ratio":
            special, x, y = abs(special), abs(x), abs(y)
    pairs = np.meshgrid(special, special)
    return [np.concatenate([pair.ravel(), rest]) for pair, rest in zip(pairs, (x, y), strict=True)]


def errors(name: str, operands: Sequence[Numbers], result: Numbers) -> Numbers:
    """In ulps of the true value. A wrong NaN, infinity or sign of zero counts as infinite."""
    dtype = result.dtype
    with np.errstate(all="ignore"):
        exact = (REFERENCES | SPECIAL_REFERENCES)[name](*[x.astype(WIDER[dtype]) for x in operands])
        rounded = exact.astype(dtype)
        size = abs(rounded)
        if name == "logaddexp":  # A negative maximum cancels the logarithm, as it does in NumPy.
            size = np.maximum(size, -np.maximum(*operands))
        if name in ("gammaln", "digamma"):  # The reflection's terms cancel at its many zeros.
            size = np.where(operands[0] < 0, np.maximum(size, 4), size)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1_000_000, help="arguments for each function")
    count = parser.parse_args().count
    print(f"{current_target().name:12}{'float32':>7}{'':33}{'float64':>7}")
    for name in REFERENCES | SPECIAL_REFERENCES:
        row = f"{name:12}"
        for dtype in WIDER:
            error, where = worst_error(name, dtype, count)
            row += f"{error:7.2f} at {', '.join(f'{x:.6g}' for x in where):29}"
        print(row.rstrip())


if __name__ == "__main__":
    main()
