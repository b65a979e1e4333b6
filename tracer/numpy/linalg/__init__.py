"""Linear algebra on stacks of matrices, which lie in the last two axes."""

from tracer.core.errors import explain_missing as _explain_missing
from tracer.numpy.linalg.decompositions import (
    EighResult,
    QRResult,
    SVDResult,
    cholesky,
    eigh,
    eigvalsh,
    qr,
    svd,
    svdvals,
)
from tracer.numpy.linalg.norms import (
    SlogdetResult,
    cond,
    det,
    matrix_norm,
    norm,
    slogdet,
    vector_norm,
)
from tracer.numpy.linalg.products import cross, diagonal, matrix_power, multi_dot, outer, trace
from tracer.numpy.linalg.solving import inv, lstsq, matrix_rank, pinv, solve
from tracer.numpy.manipulation import matrix_transpose
from tracer.numpy.products import matmul, tensordot, vecdot

__all__ = [
    "EighResult",
    "QRResult",
    "SVDResult",
    "SlogdetResult",
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]


_explain_missing(globals())
