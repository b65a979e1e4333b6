"""Comparisons and operations on bits. None has a derivative."""

import numpy as np

from tracer.primitives.checks import ANY, BITS, INTEGERS
from tracer.primitives.elementwise import Elementwise

equal = Elementwise("equal", np.equal, ANY, compares=True)
not_equal = Elementwise("not_equal", np.not_equal, ANY, compares=True)
less = Elementwise("less", np.less, ANY, compares=True)
less_equal = Elementwise("less_equal", np.less_equal, ANY, compares=True)

bitwise_and = Elementwise("bitwise_and", np.bitwise_and, BITS)
bitwise_or = Elementwise("bitwise_or", np.bitwise_or, BITS)
bitwise_xor = Elementwise("bitwise_xor", np.bitwise_xor, BITS)
shift_left = Elementwise("shift_left", np.left_shift, INTEGERS)
shift_right = Elementwise("shift_right", np.right_shift, INTEGERS)
