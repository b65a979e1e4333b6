"""Rows for arithmetic, logic, elementary functions and conversions."""

from tests.operations import PAIRS, POSITIVE, TERNARY, UNARY, UNIT, binary, each, row, unary

# Arithmetic and logic
binary("add multiply copysign")
binary("subtract", kinds="iuf")
binary("divide floor_divide remainder divmod", domain=POSITIVE)
binary("maximum minimum", signed_zeros=False)
binary("power", kinds="f", domain=POSITIVE, ulps=4)
binary("power", label="integers", kinds="biu", domain=(0, 9), special=False)
binary("bitwise_and bitwise_or bitwise_xor left_shift right_shift", kinds="biu")
binary("equal not_equal less less_equal greater greater_equal")
binary("logical_and logical_or logical_xor")
binary("isclose", kinds="f")
unary("negative positive sign", kinds="iuf")
unary("absolute fabs square floor ceil trunc rint logical_not nan_to_num")
unary("isnan isinf isfinite isposinf isneginf signbit")
unary("reciprocal", kinds="f", domain=POSITIVE)
unary("invert", kinds="biu")
unary("round", kinds="iuf")
unary("round", 2, label="hundredths", kinds="iuf")
unary("round", -1, label="tens", kinds="if", domain=(-99, 99), special=False)
unary("clip", 1, 2, kinds="iuf")
for exponent in (0, 1, 2, 3, 7):
    unary("power", exponent, label=str(exponent), kinds="iuf", ulps=exponent)
for exponent in (-1, -2, 0.5, 2.5, 100):
    unary("power", exponent, label=str(exponent), kinds="f", domain=(0.5, 1.1), ulps=4)
row("where", lambda xp, c, x, y: xp.where(c > 0, x, y), TERNARY)
row("lax.select", lambda xp, x, y: xp.lax.select(x > y, x, y), PAIRS)
each("clip", TERNARY, label="arrays", signed_zeros=False)
each("allclose array_equal", PAIRS)
unary("lax.stop_gradient", differentiable=False)

# Elementary functions
unary("sqrt", domain=POSITIVE)
unary("log log2 log10 log1p", domain=POSITIVE, ulps=4)
unary("exp exp2 expm1 sin cos arctan sinh cosh tanh arcsinh deg2rad rad2deg", ulps=4)
unary("tan arcsin arccos arctanh", domain=UNIT, ulps=4)
unary("arccosh", domain=(1.2, 5.0), ulps=4)
unary("erf", kinds="f", ulps=4)
binary("arctan2 hypot", ulps=4)
binary("logaddexp", ulps=4, cancels=True)

# Conversions
for target in ("bool", "int8", "uint16", "int32", "uint64"):
    unary("astype", target, label=f"integers-to-{target}", kinds="biu")
    unary("astype", target, label=f"floats-to-{target}", kinds="f", domain=(0, 99), special=False)
unary("astype", "float32", label="float32", differentiable=False)
unary("astype", "float64", label="float64")
row("view", lambda xp, x: x.view(f"u{x.itemsize}"), UNARY, kinds="if")

# Activations
unary("nn.relu", kinds="iuf")
unary("nn.sigmoid nn.softplus", ulps=4)
