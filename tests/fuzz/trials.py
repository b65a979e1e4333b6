"""One trial: Hypothesis draws a program, it is compared, and a failure is shrunk to a script."""

import functools
import hashlib
import random
import traceback
from collections import Counter
from typing import NamedTuple

from hypothesis import strategies as st

from tests.standin.loading import load_driver
from tracer.backends.codegen.host import runnable_levels

from .comparisons import COMPARISONS, LEVELS, Comparison, is_differentiable
from .generator import draw
from .rounding import Reference
from .workers import note

# Arrays of the last size are tiled, and split between threads, by the cost model's own choice.
_SIZES = {40: 6, 400: 6, 3000: 5, 30_000: 2, 300_000: 1}
_LARGEST_ON_STANDIN = 30_000
_LENGTHS = (1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 6, 10)
_WEIGHTS = {"any plan": 5, "derivatives": 0, "unfused": 2, "GPU, any plan": 2, "AVX-512": 0.5}
_MOST_SHRINKS = 150


class Recipe(NamedTuple):
    """All else follows from the seed. Were Hypothesis to draw each choice, its liking for simple
    values, and for values like earlier ones, would make most trials alike."""

    seed: int
    names: tuple = ()
    """The comparisons to make, if not the tuned one, one that is drawn, and derivatives."""


def recipes(*names):
    seeds = st.randoms(use_true_random=True).map(lambda source: source.getrandbits(48))
    return st.builds(Recipe, seeds, st.just(names))


class Outcome(NamedTuple):
    digest: bytes
    """Of the program and its types."""
    counts: Counter
    failure: str | None = None
    """A script that repeats it."""


@functools.cache
def possible_comparisons():
    lacking = {name for name, level in LEVELS.items() if level not in runnable_levels()}
    lacking |= {name for name in COMPARISONS if "GPU" in name and load_driver().problem}
    return [name for name in COMPARISONS if name not in lacking]


def _suits(name, program, largest):
    if name == "derivatives":
        return is_differentiable(program) and largest <= 3000
    return "GPU" not in name or largest <= _LARGEST_ON_STANDIN or not load_driver().is_standin


def plan_trial(recipe):
    """A draft that suits the recipe's comparisons, and those comparisons."""
    chance = random.Random(str(recipe))
    while True:
        (largest,) = chance.choices([*_SIZES], _SIZES.values())
        draft = draw(chance.getrandbits(32), chance.choice(_LENGTHS), largest)
        if all(_suits(name, draft.program, largest) for name in recipe.names):
            break
    names = recipe.names
    if not names:
        others = [x for x in possible_comparisons()[1:] if _suits(x, draft.program, largest)]
        names = "tuned", *chance.choices(others, [_WEIGHTS.get(name, 1) for name in others])
        # Eager mode shares the rules for derivatives, so no other comparison can fault them.
        names += ("derivatives",) * ("derivatives" in others)

    def with_options(name):
        """The tuned comparison runs the very code that a user gets."""
        checks = name != "tuned" and chance.random() < 1 / 3
        has_canaries = name not in ("tuned", "derivatives") and "GPU" not in name and not checks
        donates = name not in ("derivatives", "uncompiled") and chance.random() < 0.5
        hurries = name not in ("tuned", *LEVELS) and chance.random() < 0.85
        return Comparison(name, checks, donates, chance.getrandbits(32), hurries, has_canaries)

    return draft, [*map(with_options, names)]


def run_trial(recipe):
    drawing = f"from {__name__} import Recipe, Reference, plan_trial\n\n"
    drawing += f"Reference(plan_trial({recipe})[0].program)"
    note(drawing)
    try:
        draft, comparisons = plan_trial(recipe)
        program = draft.program
        note(script(program, comparisons[0]))
        reference = Reference(program)
    except Exception as error:
        return Outcome(b"", Counter(), f"{drawing}\n{as_comment(error)}")
    digest = hashlib.sha256(f"{program.source}{program.inputs}".encode()).digest()
    counts = Counter()
    for comparison in comparisons:
        note(script(program, comparison))
        try:
            comparison.make(reference)
        except Exception as error:
            draft, error = _shrunk(draft, comparison, error)
            failure = f"{script(draft.program, comparison)}\n{as_comment(error)}"
            return Outcome(digest, counts, failure)
        counts[comparison.name] += 1
        counts["in the checking mode"] += comparison.checks
        counts["with canaries alone"] += comparison.has_canaries
        counts["with donation"] += comparison.donates
    counts["programs with a difference that ill-conditioning excused"] += reference.has_excused
    return Outcome(digest, counts)


def _shrunk(draft, comparison, error):
    """The simplest draft found that fails with the same kind of error, and that error."""
    candidates = draft.simpler()
    for _ in range(_MOST_SHRINKS):
        if (candidate := next(candidates, None)) is None:
            break
        note(script(candidate.program, comparison))
        try:
            comparison.make(Reference(candidate.program))
        except Exception as other:
            if type(other) is type(error):
                draft, error, candidates = candidate, other, candidate.simpler()
    return draft, error


def script(program, comparison):
    return (
        "from tests.fuzz.comparisons import Comparison, compare\n"
        "from tests.fuzz.programs import Program\n\n"
        f"program = {program}\ncompare(program, {comparison})"
    )


def as_comment(error):
    lines = "".join(traceback.format_exception(error, limit=-2, chain=False)).splitlines()
    return "\n".join(f"# {line}" for line in lines[:40])
