"""Types for the annotations of users' functions."""

from typing import Any, TypeAlias

import numpy as np

from tracer.core.array import Array

__all__ = ["ArrayLike", "DTypeLike"]

ArrayLike: TypeAlias = Array | np.ndarray | np.bool_ | np.number | bool | int | float | complex
"""This is whatever a transform takes as a leaf. It also serves in `isinstance`."""
DTypeLike: TypeAlias = str | type[Any] | np.dtype[Any]
"""This is whatever names a dtype."""
