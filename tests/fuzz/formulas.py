"""Statements that are one formula with blanks. Each is defined for all values of its operands."""

INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")

UNARY = (
    "tnp.tanh({x})",
    "tnp.sin({x})",
    "tnp.exp(-{x} ** 2)",
    "tnp.log(1 + {x} * {x})",
    "tnp.sqrt({x} ** 2 + 1)",
    "tnp.clip({x}, -0.45, 0.7)",
    "abs({x})",
    "0.3 - {x}",
    "-{x}",
    "{x} * 1.5",
    "{x} ** 3",
    "1 / (1 + tnp.exp(-{x}))",
    "nn.relu({x})",
    "nn.softplus({x})",
)
BINARY = (
    "{x} + {y}",
    "{y} - {x}",
    "{x} * {y}",
    "{x} / (1.5 + tnp.cos({y}))",
    "tnp.maximum({x}, {y})",
    "tnp.minimum({y}, {x})",
    "tnp.logaddexp({x}, {y})",
    "tnp.where({x} < {y}, {x}, {y})",
    "tnp.stack([tnp.sin({x}) + tnp.cos({y}), tnp.sin({x}) * tnp.cos({y})], -1).mean(-1)",
)

_ON_THE_LINE = "tnp.cos tnp.arctan tnp.sinh tnp.cosh tnp.arcsinh tnp.expm1 special.i0e special.i1e "
_ON_THE_LINE += "special.erf special.erfc special.ndtr special.log_ndtr special.expit"
_STEPS = "tnp.floor tnp.ceil tnp.round tnp.trunc tnp.sign"
_WITHIN_ONE = "tnp.tan tnp.arcsin tnp.arccos tnp.arctanh tnp.log1p special.erfinv special.erfcx"
_ABOVE_ONE = "tnp.log10 tnp.arccosh special.gammaln special.gamma special.digamma"
MATHS = (
    *[f"{name}({{x}})" for name in _ON_THE_LINE.split()],
    *[f"{name}({{x}} * 3)" for name in _STEPS.split()],
    *[f"{name}(0.9 * tnp.sin({{x}}))" for name in _WITHIN_ONE.split()],
    *[f"{name}(1.1 + abs({{x}}))" for name in _ABOVE_ONE.split()],
    "special.ndtri(0.5 + 0.45 * tnp.sin({x}))",
    "special.erfcinv(1 + 0.9 * tnp.sin({x}))",
    "special.logit(0.5 + 0.45 * tnp.sin({x}))",
    "special.polygamma(1, 1 + abs({x}))",
    "special.xlogy({x}, 0.5 + abs({y}))",
    "special.xlog1py({x}, abs({y}))",
    "special.rel_entr(0.5 + abs({x}), 0.5 + abs({y}))",
    "stats.norm.pdf({x})",
    "tnp.arctan2({x}, 0.5 + abs({y}))",
    "(0.5 + abs({x})) ** tnp.sin({y})",
    "(1 + abs({x})) ** -2",
    "{x} % (0.5 + abs({y}))",
    "{x} // (0.5 + abs({y}))",
    "tnp.copysign({x}, {y} + 0.1)",
    "tnp.nextafter({x}, {y})",
    "lax.stop_gradient({x}) * {y}",
)
# What a wrapper or a rewrite must leave as it is, and NaN that must neither spread nor vanish
PITFALLS = (
    "with_own_jvp(lambda a: tnp.sin(a) * a)({x})",
    "with_own_vjp(lambda a: tnp.tanh(a) + a)({x})",
    "tracer.grad(checkpoint(lambda a: tnp.sin(tracer.distributed.all_sum(a)).sum()))({x})",
    "tnp.log(tnp.exp({x}) + tnp.exp({y}))",
    "1 - tnp.exp(-abs(halved({x})))",
    "tnp.where({x} > 0.1, tnp.sqrt({x}), {y})",
    "tnp.isnan(tnp.maximum(tnp.log({x} + 0.9), {y}))",
    "{x} * 0 + {x} / 1 - 0",
    "{x} - {x}",
)
# Complex values live within one statement, so that every program's results are real.
_Z = "lax.complex({x}, tnp.sin({y}))"
_ANALYTIC = "exp expm1 sin cos sinh cosh"
_WITH_CUTS = "log log1p sqrt tan tanh arcsin arccos arctan arcsinh arccosh arctanh"
COMPLEX = (
    *[f"tnp.{name}({_Z}).imag" for name in _ANALYTIC.split()],
    *[f"tnp.{name}(0.5 + 0.5j + tnp.sin({_Z}) / 4).real" for name in _WITH_CUTS.split()],
    f"abs({_Z} * ({{y}} - 2j) + 0.01)",
    f"({_Z} ** 3 / (1.5j + {{y}})).real",
    f"((3 + tnp.sin({_Z})) ** (1j * {{y}})).imag",
    f"tnp.angle(tnp.where({{mask}}, {_Z}.conj(), {{y}}) + 2j)",
    f"({_Z}.astype('complex128') * 1j).real.astype('{{dtype}}')",
    f"({_Z} * {{y}}).sum({{axis}}).imag",
    f"tnp.cumsum(tnp.flip({_Z}), {{axis}}).real",
    f"({_Z}[..., None, :] @ {_Z}[..., None]).imag",
    f"lax.fori_loop(0, 3, lambda _, z: z * tnp.exp(1j * z.real), {_Z}).real",
    f"tnp.fft.fft({_Z}, axis={{axis}}, norm='ortho').imag",
    f"tnp.fft.ifft({_Z}, {{count}}).real",
    "tnp.fft.irfft(tnp.fft.rfft({x}) * 1j, {last})",
    "tnp.fft.rfftn({x}, axes={axes}, norm='ortho').real",
)
# These need an axis.
ALONG_AN_AXIS = (
    "nn.softmax({x}, {axis})",
    "nn.log_softmax({x}, {axis})",
    "({x} - {x}.mean({axes}, keepdims=True)) / tnp.sqrt(tnp.var({x}, {axes}, keepdims=True) + 1)",
    "{x} + tnp.arange({last}) / {last}",
    "{x} * np.linspace(-1, 1, {last}, dtype='{dtype}')",
    "{x} * tracer.random.uniform(tracer.random.key({small}), ({last},), '{dtype}')",
)
# These read an element's neighbours, which may be overwritten or in another tile.
SHIFTS = (
    "{x} + tnp.flip({x}, {axis}) / 2",
    "{x} - {x}.T.reshape({x}.shape) / 2",
    "{x} - tnp.take({x}, np.arange(1), {axis}) / 2",
    "(lambda a: a - tnp.roll(a, 1, {axis}))(tnp.sin({x}))",
    "tnp.diff(tnp.tanh({x}), axis={axis}, append=0)",
    "(lambda a: a + tnp.pad(a, 1)[(slice(2, None),) * a.ndim])(tnp.sin({x}))",
)
REDUCTIONS = (
    "{x}.sum({axes}, keepdims={flag})",
    "{x}.sum({axes}, keepdims={flag})",
    "({x} * {y} * 0.5).sum({axis})",
    "{x}.mean({axes}, keepdims={flag})",
    "{x}.max({axes}, keepdims={flag})",
    "{x}.min({axes}, keepdims={flag})",
    "(-1 - abs({x})).max({axes})",
    "(1 + abs({x})).min({axes})",
    "(1 + tnp.sin({x}) / {size}).prod({axes}, keepdims={flag})",
    "tnp.var({x}, {axes}, keepdims={flag})",
    "nn.logsumexp({x}, {axes}, keepdims={flag})",
    "tnp.isnan(tnp.where({mask} & ({x} > 1), np.nan, {x}).max({axis}))",
    "{x} + {x}[..., :0].sum(-1, keepdims=True)",
)
RUNNING = (
    "tnp.cumsum({x}, {axis})",
    "lax.cumsum({x}, {axis}, reverse={flag})",
    "lax.cummax({x}, {axis}, reverse={flag})",
    "lax.cumprod(1 + tnp.sin({x}) / {size}, {axis}, reverse={flag})",
)
ORDERING = (
    "tnp.sort({x}, {axis})",
    "tnp.argsort({x}, {axis})",
    "tnp.argmax({x}, {axis})",
    "lax.top_k({x}, {count})[{bit}]",
    "tnp.flatnonzero({x} > 0, size={last})",
)

# For every dtype
ANY_DTYPE = (
    "tnp.where({mask}, {x}, {y})",
    "tnp.where({mask}, {x}, tnp.zeros_like({x}))",
    "{x} * {mask}",
    "{x} {comparison} {y}",
    "{x}.astype(bool)",
)
MOVES = (
    "tnp.flip({x}, {axis})",
    "tnp.roll({x}, {small}, {axis})",
    "tnp.tril(tnp.atleast_2d({x}), {bit})",
)
FROM_FLOATS = (
    "{x}.astype('{float}')",
    "tnp.clip({x} * 9, 0, 127).astype('{integer}')",
    "tnp.minimum(abs({x}) * 40, 127).astype('{integer}')",
    "tnp.clip({x} * 99, -999, 999).astype('int32')",
    "{x} {comparison} 0.25",
)
CASTS = ("{x}.astype('{integer}')", "({x} * {y}).astype('{integer}')", "{x}.astype(bool)")
_OPERATORS = "+ - * // % & | ^ << >>"
ON_INTEGERS = (
    *[f"{{x}} {operator} {{y}}" for operator in _OPERATORS.split()],
    *[f"{{x}} {operator} {{small}}" for operator in ("*", "//", "%", "<<", ">>", "**")],
    "tnp.maximum({x}, {y})",
    "tnp.minimum({x}, {y})",
    "-{x}",
    "~{x}",
    "abs({x})",
    "tnp.sign({x})",
    "{x}.astype('{integer}')",
    "{x}.astype('{integer}')",
    "{x}.view('{unsigned}')",
)
ON_BOOLS = ("{x} & {y}", "{x} | {y}", "{x} ^ {y}", "~{x}", "{x}.astype('{integer}')")
TO_FLOATS = (
    "tnp.sin(({x}.astype('int64') % 11).astype('{own_float}')) * {floats}",
    "tnp.arctan({x}.astype('{own_float}')) + {floats}",
    "through_python({x})",
)
EXACT_REDUCTIONS = (
    "{x}.sum({axes}, keepdims={flag})",
    "{x}.sum({axes}, dtype='{integer}')",
    "({x}.astype('{integer}') | 1).prod({axes})",
    "{x}.max({axes}, keepdims={flag})",
    "{x}.min({axes})",
    "({x} & {y}).any({axes})",
    "({x} | {y}).all({axes})",
    "tnp.cumsum({x}, {axis})",
    "lax.cummin({x}, {axis}, reverse={flag})",
)

# `{x}` is a stack of square matrices, and `{regular}` one that is far from singular.
MATRICES = (
    "tnp.linalg.solve({regular}, {x})",
    "tnp.linalg.inv({regular})",
    "tnp.linalg.slogdet({regular})[1]",
    "linalg.solve_triangular({regular}, {x}, trans={bit}, lower={flag})",
    "linalg.lu_solve(linalg.lu_factor(tnp.flip({regular}, -2)), {x}, trans={bit})",
    "tnp.linalg.cholesky({regular} @ {regular}.mT)",
    "abs(tnp.linalg.qr({regular})[{bit}])",
    "tnp.linalg.eigh({regular} + {regular}.mT)[0]",
    "tnp.linalg.eigh({regular} + {regular}.mT)[1] ** 2",
    "tnp.linalg.svdvals({regular})",
    "tnp.linalg.norm({regular}, axis=-1)",
    "tracer.grad(lambda a: tnp.linalg.norm(a) * tnp.linalg.svdvals(a).max())({regular})",
    "tracer.jvp(tnp.linalg.svdvals, ({regular},), ({regular},))[1]",
    "tnp.linalg.svd({regular}, full_matrices=False)[0] ** 2",
)


class Formulas(tuple):
    """Writes one of them, with its blanks filled."""

    def __call__(self, writer, x):
        return writer.choose(*self).format_map(_Blanks(writer, x))


def siblings(writer, x):
    """Several results of one array, whose stores of unlike widths may share a loop."""
    is_float = x.kind == "f"
    casts = Formulas(FROM_FLOATS if is_float else CASTS)
    others = Formulas(UNARY if is_float else ON_BOOLS if x.kind == "b" else ON_INTEGERS)
    reductions = Formulas(REDUCTIONS if is_float else EXACT_REDUCTIONS)
    for _ in range(writer.choose(1, 1, 2)):
        writer.add(writer.choose(casts, casts, others, reductions)(writer, x))
    return reductions(writer, x)


class _Blanks(dict):
    """Draws what a formula asks for, once each."""

    def __init__(self, writer, x):
        self.writer, self.x = writer, x

    def __missing__(self, name):
        writer, x = self.writer, self.x
        own_float = writer.values[0].dtype
        self[name] = {
            "x": lambda: x,
            "y": lambda: writer.broadcastable(x.shape, x.dtype),
            "mask": lambda: writer.broadcastable(x.shape, "bool"),
            "floats": lambda: writer.broadcastable(x.shape, own_float),
            "regular": lambda: writer.add(_regular(x)),
            "axis": lambda: writer.axis(x),
            "axes": lambda: tuple({writer.axis(x) for _ in range(writer.choose(1, 1, 3))}),
            "last": lambda: x.shape[-1],
            "count": lambda: writer.size(x.shape[-1]),
            "size": lambda: x.size,
            "small": lambda: writer.choose(1, 2, 3, 7, 8),
            "bit": lambda: writer.choose(0, 1),
            "flag": lambda: writer.chance(0.5),
            "comparison": lambda: writer.choose("<", "<=", "==", "!=", ">", ">="),
            "dtype": lambda: x.dtype,
            "own_float": lambda: own_float,
            "float": lambda: writer.choose("float32", "float64"),
            "integer": lambda: writer.choose(*INTEGERS),
            "unsigned": lambda: "u" + x.dtype.removeprefix("u"),
        }[name]()
        return self[name]


def _regular(x):
    """Its diagonal dominates, and keeps the eigenvalues apart."""
    size = x.shape[-1]
    diagonal = f"np.diag(np.linspace(2, 4, {size}, dtype='{x.dtype}'))"
    return f"tnp.sin({x}) / {size} + {diagonal}"
