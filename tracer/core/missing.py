"""What to tell someone who looks for a name that NumPy, JAX or Theano has, and tracer has not."""

import sys
from typing import Any, NoReturn

_ADVICE = {
    "function": "Write a Python function, and compile it with `tracer.jit`",
    "shared": "Pass the value as an argument, and return the new one",
    "config": "Settings are environment variables, and 64-bit types are always on",
    "tree_util tree_map tree_leaves tree_flatten": "Use `tracer.tree`, as in `tracer.tree.map`",
    "make_jaxpr": "Use `tracer.make_ir`",
    "pmap shard_map psum pmean": (
        "A program runs on one device. To map, use `tracer.vmap`; for several processes, "
        "`tracer.distributed`"
    ),
    "random": "Use `tracer.random`, whose samplers take a key",
    "seed rand randn default_rng RandomState": (
        "There is no hidden state: write `random.normal(random.key(seed), shape)`"
    ),
    "scalar vector matrix dscalar dvector dmatrix fscalar fvector fmatrix ivector": (
        "There are no symbolic variables to declare: a function's arguments take their place"
    ),
    "set_subtensor inc_subtensor put": "Write `x.at[i].set(value)`, or `.add(value)`",
    "fft eig eigvals complex64 complex128": (
        "There are no complex numbers. NumPy's function can run through `tracer.pure_callback`"
    ),
    "float16 bfloat16": "The floats are float32 and float64",
    "save load": "Use `tracer.save` and `tracer.load`",
    "dot_general": "Use `tracer.numpy.einsum` or `tensordot`",
}


def explain_missing(namespace: dict[str, Any]) -> None:
    """Give a module a `__getattr__`, unseen by type checkers, which would take any name then."""

    def explain(name: str) -> NoReturn:
        fault = f"module {namespace['__name__']!r} has no attribute {name!r}"
        advice = None if name.startswith("_") else _advice(name)
        raise AttributeError(f"{fault}.\n{advice}." if advice else fault)

    namespace["__getattr__"] = explain


def _advice(name: str) -> str | None:
    for names, advice in _ADVICE.items():
        if name in names.split():
            return advice
    for other in ("tracer.numpy", "tracer.nn", "tracer.lax"):
        if other in sys.modules and name in vars(sys.modules[other]):
            return f"It is in `{other}`"
    return None
