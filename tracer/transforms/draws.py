"""Refusing a draw from a stateful random generator, which a trace would freeze into its graph."""

import ctypes
import pickle
import random
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from tracer.core.graph import Graph
from tracer.eager.fingerprint import content_fingerprint

GENERATOR_MAKERS = frozenset({
    "MT19937", "PCG64", "PCG64DXSM", "Philox", "Random", "RandomState", "SFC64", "SystemRandom",
    "default_rng", "urandom",
})  # fmt: skip
"""Code with one of these names may seed a generator from the operating system."""
_ROUNDS = 3


def is_generator(value: Any) -> bool:
    kind, numpys = type(value), sys.modules.get("numpy.random")
    if numpys and issubclass(kind, numpys.Generator | numpys.RandomState | numpys.BitGenerator):
        return True
    return issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom)


def generator_states(own: Sequence[Any] = ()) -> list[Any]:
    """Return the states of Python's and NumPy's global generators, and of the user's `own`."""
    generators = [vars(random)["_inst"]]
    if numpys := sys.modules.get("numpy.random.mtrand"):
        generators += [numpys._rand, numpys.get_bit_generator()]
    return [*map(_fields, generators), generators[0].gauss_next, own and pickle.dumps(own)]


def _fields(value: Any) -> bytes:
    """Return the C fields of an object, among which these generators keep all of their state.

    A loop outside `jit` asks twice in every call, and `get_state` would double its time.
    """
    header = object.__basicsize__
    return ctypes.string_at(id(value) + header, type(value).__basicsize__ - header)


def refuse_draws(
    subject: str, trace: Callable[[], Graph], own: Sequence[Any] = (), may_seed: bool = False
) -> None:
    """Raise if a function that has been traced once draws new numbers each time that it runs.

    One that seeds its generator first, or draws only in its first call, now leaves the generators
    as they were. If they move but the graph stays the same, the draws may be another thread's,
    which then also moves them while this one sleeps. A function that `may_seed` a generator of its
    own shows its draws only in its graph.
    """
    before, first = generator_states(own), content_fingerprint(trace(), exact=False)
    if generator_states(own) == before and not may_seed:
        return
    for _ in range(_ROUNDS):
        before, start = generator_states(own), time.perf_counter()
        if content_fingerprint(trace(), exact=False) != first:
            break
        if (after := generator_states(own)) == before:
            return
        time.sleep(time.perf_counter() - start)
        if generator_states(own) != after:
            return
    raise RuntimeError(
        f"{subject} draws from a random generator of NumPy's or Python's. It runs only while it is "
        "traced, so the same numbers would be used for ever.\n"
        "Pass a key and draw with `tracer.random` (a layer has `self.next_key()`), or draw outside "
        "and pass the numbers as an argument."
    )
