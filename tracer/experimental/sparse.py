"""`BCOO`: a sparse vector or matrix, as a pytree of its stored values and their coordinates."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.dtypes import INT32, INT64, DType
from tracer.core.errors import ConcretizationError, ShapeError
from tracer.core.graph import Shape
from tracer.numpy.arguments import Axes, checked_axes, checked_shape
from tracer.numpy.promotion import ArrayLike, promote
from tracer.numpy.subscripts import integer_array

__all__ = ["BCOO"]


class BCOO:
    """This holds the value `data[n]` at the coordinates `indices[n]`, and zeros elsewhere.

    Values at the same coordinates add up. One whose coordinates lie outside `shape` is padding.
    """

    data: Array
    indices: Array
    shape: Shape
    # NumPy then leaves `ndarray @ BCOO` to this class.
    __array_ufunc__ = None

    def __init__(
        self,
        args: tuple[ArrayLike, ArrayLike],
        *,
        shape: Sequence[int],
        indices_sorted: bool = False,
        unique_indices: bool = False,
    ) -> None:
        data, indices = tnp.asarray(args[0]), tnp.asarray(integer_array(args[1], "BCOO"))
        vars(self).update(data=data, indices=indices, shape=checked_shape("BCOO", shape))
        if self.ndim not in (1, 2) or data.ndim != 1 or indices.shape != (len(data), self.ndim):
            raise ShapeError(
                "BCOO needs a vector of values, and for each a row of coordinates in a vector or "
                f"a matrix, got {data.type} and {indices.type} for the shape {self.shape}.\n"
                "For a batch, use `vmap`."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(
            f"A BCOO is immutable, so `{name}` cannot be set.\n"
            "Make another, as in `BCOO((data, m.indices), shape=m.shape)`."
        )

    @classmethod
    def fromdense(cls, mat: ArrayLike, *, nse: int | None = None) -> "BCOO":
        """Store the first `nse` elements that are not zero. By default it is all of them."""
        x = tnp.asarray(mat)
        try:
            count = operator.index(tnp.count_nonzero(x) if nse is None else nse)
        except ConcretizationError as error:
            raise ConcretizationError(f"{str(error).splitlines()[0]}\nPass `nse`.") from None
        places = tnp.nonzero(x, size=count, fill_value=x.shape)
        data = x.at[places].get(mode="fill", fill_value=0)
        return cls((data, tnp.asarray(tnp.stack(places, 1), _index_dtype(x.shape))), shape=x.shape)

    @classmethod
    def from_scipy_sparse(cls, mat: Any) -> "BCOO":
        """Copy one of SciPy's sparse arrays or matrices."""
        found = mat.tocoo()
        indices = np.stack(found.coords, 1).astype(_index_dtype(found.shape))
        return cls((found.data, indices), shape=found.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def nse(self) -> int:
        """Return the number of stored elements."""
        return len(self.data)

    @property
    def T(self) -> "BCOO":
        return BCOO((self.data, self.indices[:, ::-1]), shape=self.shape[::-1])

    def transpose(self) -> "BCOO":
        return self.T

    def astype(self, dtype: Any) -> "BCOO":
        return self._with(tnp.astype(self.data, dtype))

    def todense(self) -> Array:
        """Return the array with its zeros."""
        zeros = tnp.zeros(self.shape, self.dtype)
        dense: Array = zeros.at[self._places()].add(self.data, mode="drop")
        return dense

    def sum(self, axis: Axes = None) -> Array:
        """Return the dense sum over `axis`."""
        axes = checked_axes("sum", axis, self.ndim)
        total: Any = self if axes else self.todense()
        for summed in sorted(axes, reverse=True):
            ones = tnp.ones(self.shape[summed], tnp.sum(self.data[:0]).dtype)
            total = total @ ones if summed else ones @ total
        result: Array = total
        return result

    def _places(self) -> tuple[Array, ...]:
        """Return the coordinates without signs, so that a negative one is out of range."""
        return tuple(tnp.astype(self.indices.T, f"u{max(self.indices.dtype.itemsize, 4)}"))

    def _with(self, data: Array) -> "BCOO":
        return BCOO((data, self.indices), shape=self.shape)

    def _scaled(self, function: Callable[[Any, Any], Array], other: ArrayLike) -> "BCOO":
        """Combine each stored value with the element of a dense array that broadcasts to it."""
        dense = tnp.asarray(other)
        if dense.ndim:
            dense = tnp.broadcast_to(dense, self.shape).at[self._places()].get(mode="clip")
        return self._with(function(self.data, dense))

    def __mul__(self, other: ArrayLike) -> "BCOO":
        return NotImplemented if isinstance(other, BCOO) else self._scaled(tnp.multiply, other)

    __rmul__ = __mul__

    def __truediv__(self, other: ArrayLike) -> "BCOO":
        return NotImplemented if isinstance(other, BCOO) else self._scaled(tnp.divide, other)

    def __neg__(self) -> "BCOO":
        return self._with(-self.data)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, BCOO):
            return self.todense() + other
        if other.shape != self.shape:
            raise ShapeError(f"A sum needs sparse arrays of one shape, got {self} and {other}.")
        data, indices = (
            tnp.concatenate(pair) for pair in zip(_parts(self), _parts(other), strict=True)
        )
        return BCOO((data, indices), shape=self.shape)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return other - self.todense()

    def __matmul__(self, other: ArrayLike) -> Array:
        if isinstance(other, BCOO):
            raise TypeError("One operand of `@` must be dense.\nConvert one with `.todense()`.")
        data, x = promote(self.data, other)
        axis = max(x.ndim - 2, 0)
        if x.shape[axis : axis + 1] != self.shape[-1:]:
            raise ShapeError(f"`@` needs matching inner axes, got {self} and {x.type}.")
        matrix = self.ndim == 2
        x, count = tnp.moveaxis(x, axis, 0), self.shape[0] if matrix else 1
        places = self._places()
        rows, columns = places[0] if matrix else 0, places[-1]
        # Padding goes to a spare row, which is quicker than a test for each term.
        result = tnp.zeros((count + 1, *x.shape[1:]), x.dtype)
        if len(x):
            terms = tnp.expand_dims(data, range(1, x.ndim)) * x.at[columns].get(mode="clip")
            result = result.at[tnp.where(columns < len(x), rows, count)].add(terms, mode="clip")
        result = result[:count]
        return tnp.moveaxis(result, 0, axis) if matrix else result[0]

    def __rmatmul__(self, other: ArrayLike) -> Array:
        x = tnp.asarray(other)
        if x.ndim < 2:
            return self.T @ x
        flipped = self.T @ tnp.matrix_transpose(x)
        return tnp.matrix_transpose(flipped) if self.ndim == 2 else flipped

    def __repr__(self) -> str:
        if not isinstance(self.data, Array):
            return f"BCOO({self.data!r}, shape={self.shape})"
        return f"BCOO({self.dtype}{list(self.shape)}, nse={self.data.shape[-1]})"


def _index_dtype(shape: Shape) -> DType:
    return INT32 if max(shape, default=0) < 2**31 else INT64


def _parts(x: BCOO) -> tuple[Array, Array]:
    return x.data, x.indices


def _assembled(shape: Shape, parts: Sequence[Any]) -> BCOO:
    """Make one without checks, since a transform may put anything in the place of its arrays."""
    x = object.__new__(BCOO)
    vars(x).update(data=parts[0], indices=parts[1], shape=shape)
    return x


tree.register_node(BCOO, lambda x: (_parts(x), x.shape), _assembled)
tree.name_children(BCOO, lambda _: ("data", "indices"))
