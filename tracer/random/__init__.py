"""Random numbers as pure functions of a key, with the same values eager, compiled and batched.

    key, subkey = random.split(random.key(0))
    noise = random.normal(subkey, (3, 4))

A key gives the same samples each time that it is used, so split off a new one for each draw.
"""

# ruff: noqa: F403

from tracer.core.errors import explain_missing as _explain_missing
from tracer.random.continuous import *
from tracer.random.derived import *
from tracer.random.discrete import *
from tracer.random.keys import *
from tracer.random.trials import *

_explain_missing(globals())
