"""Every elementwise primitive in the kernel IR, for any dtype, vector width and target.

Nothing here calls a maths library, and a lane's result depends on that lane alone. A new primitive
needs one function, in whichever of these modules suits it:

    @implements("cosh", cost=18, float64_cost=24)
    def cosh(k: Kernel, x: Value) -> Value:
        half = exp(k, abs(x), -1)
        return half + 0.25 / half
"""

from . import arithmetic, exponential, logarithm, power, special, trigonometric  # noqa: F401
from .arithmetic import apply, cost

__all__ = ["apply", "cost"]
