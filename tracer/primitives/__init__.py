"""The operations of the graph, a file per family, each with all of its rules.

The callables here are strict about dtypes: promotion belongs to `tracer.numpy`. An elementwise
primitive is exported by being defined in `elementary.py` or `special.py`.
"""

# ruff: noqa: F401, F403
from tracer.core.tracing import constant
from tracer.primitives.elementary import *
from tracer.primitives.elementwise import (
    Elementwise,
    add,
    bitcast,
    bitwise_not,
    convert,
    div,
    mul,
    neg,
    select,
    stop_gradient,
    sub,
)
from tracer.primitives.indexing import gather, gather_p, scatter, scatter_p
from tracer.primitives.parts import (
    by_parts,
    conj,
    imag,
    imag_p,
    make_complex,
    parts_of,
    real,
    real_p,
)
from tracer.primitives.products import dot, dot_p
from tracer.primitives.reductions import Reduction, reduce_max, reduce_min, reduce_prod, reduce_sum
from tracer.primitives.special import *
from tracer.primitives.validation import check, check_p
from tracer.primitives.views import (
    broadcast,
    broadcast_p,
    broadcast_to,
    concatenate,
    concatenate_p,
    full,
    iota,
    iota_p,
    move_axis,
    pad,
    pad_p,
    reshape,
    reshape_p,
    slice,
    slice_axis,
    slice_p,
    transpose,
    transpose_p,
    zeros,
)
from tracer.primitives.windows import overlap_add_p, windows_p
