"""SciPy's linear algebra, on stacks of matrices.

Arrays never change and failures give NaN, so `overwrite_*` and `check_finite` make no difference.
"""

# ruff: noqa: F403

from tracer.scipy.linalg import decompositions, functions, solving, structured
from tracer.scipy.linalg.decompositions import *
from tracer.scipy.linalg.functions import *
from tracer.scipy.linalg.solving import *
from tracer.scipy.linalg.structured import *

__all__ = [*decompositions.__all__, *functions.__all__, *solving.__all__, *structured.__all__]
