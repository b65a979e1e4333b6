"""Linear algebra on stacks of matrices, which lie in the last two axes."""

# ruff: noqa: F403

from tracer.core.errors import explain_missing as _explain_missing
from tracer.numpy.linalg import decompositions, eigenvalues, norms, products, solving
from tracer.numpy.linalg.decompositions import *
from tracer.numpy.linalg.eigenvalues import *
from tracer.numpy.linalg.norms import *
from tracer.numpy.linalg.products import *
from tracer.numpy.linalg.solving import *
from tracer.numpy.manipulation import matrix_transpose
from tracer.numpy.products import matmul, tensordot, vecdot

__all__ = ["matmul", "matrix_transpose", "tensordot", "vecdot"]
__all__ += decompositions.__all__
__all__ += eigenvalues.__all__
__all__ += norms.__all__
__all__ += products.__all__
__all__ += solving.__all__

_explain_missing(globals())
