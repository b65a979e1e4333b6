"""Powers."""

from ..builder import Kernel
from ..kernel import Value


def integer_pow(k: Kernel, x: Value, exponent: int) -> Value:
    if exponent < 0:
        return 1 / integer_pow(k, x, -exponent)
    if exponent < 2:
        return x if exponent else k.constant(1, x.dtype, x.lanes)
    root = integer_pow(k, x, exponent // 2)
    return root * root * x if exponent % 2 else root * root
