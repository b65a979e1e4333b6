"""Rows for views, for joining and cutting, and for making arrays."""

import numpy as np

from tests.operations import (
    ANY_RANK,
    BINARY,
    CUBES,
    EMPTY_CUBES,
    MATRICES,
    NO_ARGUMENTS,
    PAIRS,
    SUMS,
    UNARY,
    VECTOR_PAIRS,
    VECTORS,
    each,
    row,
)

# Shapes and indexing
each("ravel transpose atleast_1d atleast_2d copy array asarray", ANY_RANK[::2])
each("flip squeeze", ANY_RANK[::2], axis="several")
each("reshape", CUBES, (-1, 1), "F", label="fortran")
each("transpose", EMPTY_CUBES, (1, -1, 0), label="axes")
each("swapaxes moveaxis", CUBES, 0, -1)
each("expand_dims", CUBES, (0, -2))
each("matrix_transpose fliplr flipud tril triu diagonal diag", MATRICES)
each("tril triu diagonal", CUBES, -1, label="offset")
each("trace", CUBES, 1, 2, 1, **SUMS)
each("diag", VECTORS, -2, label="vector")
each("broadcast_to", (((3, 1),), ((17,),), ((),)), (2, 3, 17))
each("broadcast_arrays", BINARY)
each("tile", MATRICES, (2, 1, 3))
each("repeat", MATRICES, 3, keywords={"axis": 1}, axis="one")
each("meshgrid", VECTOR_PAIRS)
row("reshape", lambda xp, x: xp.reshape(x.T, (x.shape[1], -1)), CUBES)
row("index-integers", lambda xp, x: (x[0], x[-1, ..., 0], x[0, -1, 0]), CUBES)
row("index-slices", lambda xp, x: (x[1:, None, :-1], x[..., 2:99], x[:, 3:1]), EMPTY_CUBES)
row("index-steps", lambda xp, x: (x[::2, ::-1, 1::3], x[..., -2::-2]), EMPTY_CUBES)


# Joining and cutting
row("concatenate", lambda xp, x, y, axis=0: xp.concatenate([x, y, x], axis), PAIRS, axis="one")
row("stack", lambda xp, x, y, axis=0: xp.stack([x, y, x], axis), PAIRS, axis="one")
for name in ("hstack", "vstack", "column_stack"):
    row(name, lambda xp, x, y, name=name: getattr(xp, name)([x, y, x]), PAIRS)
row("concatenate-last", lambda xp, x, y: xp.concatenate([x, y], -1), VECTOR_PAIRS)
row("stack-last", lambda xp, x, y: xp.stack([x, y], -1), (*PAIRS, ((), ())))
row("array-nested", lambda xp, x, y: xp.array([[x, y], [y, y]]), (((3,), (3,)), ((), ())))
each("append", PAIRS, axis="one")
each("split", MATRICES, [1, 2, -1], keywords={"axis": 1}, axis="one")
each("array_split", MATRICES, 4, axis="one")
each("unstack", MATRICES, axis="one")
each("pad", MATRICES, ((1, 0), (2, 17)))
each("pad", MATRICES, 2, label="values", keywords={"constant_values": ((1, 2), (3, 4))})
each("roll", MATRICES, (2, -1), (0, 1))
each("roll", VECTORS, 3, label="one-shift", axis="several")
each("diff", MATRICES, 2, axis="one")

# Creation
for name in ("zeros", "ones"):
    each(name, NO_ARGUMENTS, (3, 17), kinds="f")
    each(f"{name}_like", UNARY)
each("full_like", UNARY, 1)
each("eye tri", NO_ARGUMENTS, 5, 17, -1, kinds="f")
each("identity arange", NO_ARGUMENTS, 19, kinds="f")
each("arange", NO_ARGUMENTS, 40, -9, -3, "int8", label="down", kinds="f")
each("arange", NO_ARGUMENTS, 0.3, 2, 0.1, label="floats", kinds="f")
each("from_dlpack", NO_ARGUMENTS, np.arange(3.0), kinds="f")
row("full", lambda xp, x: xp.full((2, 17), x), (((),), ((17,),)))
each("linspace", (((), ()), ((3,), ())), 17, kinds="f", special=False, ulps=4)
row("inspection", lambda xp, x: xp.full(xp.shape(x), xp.ndim(x) + xp.size(x), x.dtype), UNARY)
row("result_type", lambda xp, x: xp.ones(3, xp.result_type(x, 1)), UNARY[:1])
