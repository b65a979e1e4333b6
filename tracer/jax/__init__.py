"""Running unmodified JAX programs and libraries on tracer's compiler.

JAX traces and differentiates, and tracer compiles what comes of that. JAX is imported on first use.
"""

import functools
from collections.abc import Callable
from typing import Any

from tracer.autodiff.custom import custom_vjp
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.dtypes import is_inexact
from tracer.core.process import imported
from tracer.numpy.promotion import cast, operand

__all__ = ["disable", "enable", "from_jax", "jit"]

Function = Callable[..., Any]

KNOWN_VERSIONS = ("0.10.2",)
"""The bridge rests on interfaces that JAX may change, and has been checked against these."""


def _jax() -> Any:
    advice = f'Install it with `pip install "jax=={KNOWN_VERSIONS[-1]}"`, or tracer\'s `jax` extra.'
    try:
        jax, jaxlib = imported("jax"), imported("jaxlib")
    except ModuleNotFoundError as error:
        raise ImportError(f"`tracer.jax` needs JAX, which is missing.\n{advice}") from error
    if not {jax.__version__, jaxlib.__version__} <= set(KNOWN_VERSIONS):
        raise ImportError(
            f"`tracer.jax` needs one of the versions {KNOWN_VERSIONS} of JAX, got "
            f"{jax.__version__} with jaxlib {jaxlib.__version__}.\n{advice}"
        )
    return jax


def _offloading() -> Any:
    _jax()
    module = imported("tracer.jax.offloading")
    module.install()
    return module


def enable(*, strict: bool = False) -> None:
    """Have tracer compile JAX's loops and larger jitted functions from now on, in every thread.

    What tracer cannot compile stays with XLA, and the logger "tracer.jax" says why. With `strict`
    it raises `NotImplementedError` instead.
    """
    _switch(True, strict)


def disable() -> None:
    """Leave everything to XLA again, but for the functions from `tracer.jax.jit`."""
    _switch(False, False)


def _switch(is_enabled: bool, is_strict: bool) -> None:
    module = _offloading()
    if module.settings != (new := module.Settings(is_enabled, is_strict)):
        module.settings = new
        _jax().clear_caches()


def jit(fun: Function | None = None, /, *, strict: bool = False, **options: Any) -> Any:
    """Do as `jax.jit` does with these `options`, but have tracer compile all of `fun`."""
    if fun is None:
        return functools.partial(jit, strict=strict, **options)
    jax, scope = _jax(), _offloading().SCOPES[bool(strict)]

    @functools.wraps(fun)
    def named(*args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(scope):
            return fun(*args, **kwargs)

    return jax.jit(named, **options)


def from_jax(fun: Function) -> Function:
    """Return a function of tracer's arrays that does what `fun` does to JAX's.

    Its arguments and results are JAX's pytrees of arrays. Its derivatives are JAX's, so custom
    rules hold, and it can be jitted, batched and run on a GPU like any function of ours.
    """
    jax = _jax()

    @functools.wraps(fun)
    def translated(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        out_structures = []

        def flat(*values: Any) -> Any:
            args, kwargs = structure.unflatten(values)
            results, out_structure = jax.tree.flatten(fun(*args, **kwargs))
            out_structures.append(out_structure)
            return results

        results = _call_flat(flat, [operand(leaf) for leaf in leaves])
        return out_structures[0].unflatten(results)

    return translated


def _call_flat(function: Function, operands: list[Array]) -> list[Array]:
    """Call a JAX function from arrays to a list of them, whose backward pass JAX works out."""
    jax, translation = _jax(), imported("tracer.jax.translation")
    likes = [
        jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype), weak_type=x.weak)
        for x in operands
    ]
    closed = jax.make_jaxpr(function)(*likes)
    moving, moved = (
        [n for n, x in enumerate(xs) if x.dtype in dtypes.SUPPORTED and is_inexact(x.dtype)]
        for xs in (likes, closed.out_avals)
    )

    def pullback(*values: Any) -> Any:
        def of_floats(*floats: Any) -> list[Any]:
            given = dict(zip(moving, floats, strict=True))
            results = function(*[given.get(n, x) for n, x in enumerate(values[: len(likes)])])
            return [results[n] for n in moved]

        return list(jax.vjp(of_floats, *[values[n] for n in moving])[1](list(values[len(likes) :])))

    def backward(saved: list[Array], cotangents: list[Array]) -> tuple[list[Any]]:
        found = _call_flat(pullback, [*saved, *[cotangents[n] for n in moved]])
        slopes = dict(zip(moving, found, strict=True))
        return ([slopes.get(n) for n in range(len(saved))],)

    forward = custom_vjp(lambda xs: translation.call(closed, *xs))
    forward.defvjp(lambda xs: (forward(xs), xs), backward)
    results: list[Array] = forward(
        [cast(x, like.dtype) for x, like in zip(operands, likes, strict=True)]
    )
    return results
