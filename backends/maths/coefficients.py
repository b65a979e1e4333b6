"""The polynomials P behind the elementary functions, lowest power first.

Each minimises the greatest relative error of the formula beneath it. They were fitted by Lawson's
reweighted least squares on 160 Chebyshev nodes, against mpmath at 60 digits. The coefficients were
rounded to their dtype one at a time from the lowest, and the rest fitted again after each.
"""

from tracer.core.dtypes import FLOAT32, FLOAT64, DType

Coefficients = dict[DType, tuple[float, ...]]

EXP: Coefficients = {
    FLOAT32: (
        1.0, 0.49999994, 0.16666521, 0.041668274, 0.00836868, 0.0013820099,
    ),
    FLOAT64: (
        1.0, 0.5000000000000011, 0.1666666666666644, 0.0416666666665275, 0.008333333333480405,
        0.0013888888944180115, 0.0001984126953190328, 2.4801492605763664e-05, 2.755756658933069e-06,
        2.7630409525459914e-07, 2.500573773266021e-08,
    ),
}  # fmt: skip
"""exp(r) = 1 + r P(r), for |r| <= log(2) / 2."""

EXPM1: Coefficients = {
    FLOAT32: (
        0.49999997, 0.16666546, 0.041667435, 0.008366265, 0.0013870675,
    ),
    FLOAT64: (
        0.5, 0.16666666666666677, 0.041666666666666685, 0.008333333333321797, 0.0013888888888893586,
        0.00019841269885339483, 2.4801587279349238e-05, 2.7557245152264994e-06,
        2.7557329098301577e-07, 2.5108688129072392e-08, 2.0894082635516325e-09,
    ),
}  # fmt: skip
"""expm1(r) = r + r^2 P(r), for |r| <= log(2) / 2."""

LOG1P_NEAR_ZERO: Coefficients = {
    FLOAT32: (
        -0.4999999, 0.3333395, -0.25001794, 0.19962054, -0.16569695, 0.14917448, -0.14312819,
        0.087425314,
    ),
    FLOAT64: (
        0.6666666666666734, 0.399999999994166, 0.28571428742046967, 0.22222198602122292,
        0.1818356305227708, 0.15314078546641233, 0.14795707066941413,
    ),
}  # fmt: skip
"""For sqrt(1/2) <= 1 + f <= sqrt(2). In float32, log1p(f) = f + f^2 P(f).
In float64, log1p(f) = 2 s + s^3 P(s^2), where s = f / (2 + f)."""

LOG1P_TO_ONE: Coefficients = {
    FLOAT32: (
        -0.49999648, 0.3332133, -0.24857217, 0.19153848, -0.13754188, 0.07920883, -0.0300683,
        0.0053654225,
    ),
    FLOAT64: (
        0.6666666666666631, 0.4000000000015619, 0.28571428547961775, 0.22222223964030233,
        0.1818174410098603, 0.1538655656579008, 0.1330101365164174, 0.12105794772198623,
        0.08341283743475414, 0.17016525905220367,
    ),
}  # fmt: skip
"""As `LOG1P_NEAR_ZERO`, for 0 <= f <= 1."""
