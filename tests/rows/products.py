"""Rows for einsum, products of vectors, triangles and diagonals."""

from tests.operations import REFERENCE, SUMS, each, row


def einsums(xp, a, b, v):
    return (
        xp.einsum("...ij,...jk", a, b),
        xp.einsum("bii,i->b", a, v),
        xp.einsum("bij,bjk,k,i->jb", a, b, v, v),
        xp.einsum(a, [0, 1, 2], [2, 0]),
    )


def vector_products(xp, m, v):
    if xp is REFERENCE:  # NumPy has these from 2.2 on.
        products = (m @ v[..., None])[..., 0], (v[..., None, :].conj() @ m)[..., 0, :]
    else:
        products = xp.matvec(m, v), xp.vecmat(v, m)
    return *products, xp.vecdot(m, v), xp.vecdot(m, m, axis=0, keepdims=True)


def triangles(xp, x):
    square = x[:2, :2]
    return (
        x[xp.tril_indices(len(x), -1, x.shape[1])],
        x[xp.triu_indices(2)],
        x[xp.tril_indices_from(x, 1)],
        x[xp.triu_indices_from(x, 1)],
        x[xp.diag_indices(2)],
        square[xp.diag_indices_from(square)],
    )


def vander(xp, x):
    matrices = xp.vander(x), xp.vander(x, 6, increasing=True)
    # NumPy widens float32 to float64.
    return [m.astype(x.dtype) for m in matrices] if x.dtype.kind == "f" else matrices


row("einsum", einsums, (((2, 3, 3), (1, 3, 3), (3,)),), kinds="bf", **SUMS)
row("vecdot", vector_products, (((2, 3, 3), (3,)),), kinds="f", **SUMS)
each("kron", (((2, 3), (2,)), ((), (0,))), kinds="f")
row("cross", lambda xp, a, b: xp.cross(a, b, axisc=0), (((2, 3), (3,)),), kinds="f", least=3)
row("tril_indices", lambda xp, x: triangles(xp, xp.asarray(x)), (((3, 4),),), kinds="f")
each("diagflat", (((2, 2),),), 1, kinds="f")
row("vander", vander, (((3,),), ((0,),)), kinds="f", **SUMS)
