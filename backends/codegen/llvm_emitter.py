"""The LLVM emitter, which writes the kernel IR as text: many times quicker than `IRBuilder`.

v2: f32x8 = add(v0, v1)         %2 = fadd <8 x float> %0, %1
"""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracer.core.dtypes import BOOL, FLOAT32, INT32, INT64, UINT8, UINT32, DType
from tracer.core.graph import is_checking

from .kernel_ir import ARITHMETIC, COMPARISONS, POINTER, VOID, Function, Module, Value, check, wrap

# Each row gives the instruction for floats, signed integers, and everything else.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
# `fmuladd` is `fma` where the target has it; `fma` itself would call the C library elsewhere.
_INTRINSICS = {"abs": "fabs", "fma": "fmuladd", "round": "roundeven"}
# An address can multiply its index by up to this much for nothing.
_LARGEST_SCALE = 8
_AVX512_SCALING = {
    "scale": ("mask.scalef",),
    "exponent": ("mask.getexp",),
    "significand": ("mask.getmant", "i32 12"),  # from 1 to 2, never negative
    "inverse_root": ("rsqrt14",),
}


@functools.cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    names = {POINTER: "ptr", VOID: "void", BOOL: "i1", FLOAT32: "float"}
    scalar = names.get(dtype, "double" if dtype.kind == "f" else f"i{dtype.itemsize * 8}")
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _suffix(dtype: DType, lanes: int) -> str:
    scalar = f"f{dtype.itemsize * 8}" if dtype.kind == "f" else type_name(dtype)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def _number(number: Any, dtype: DType) -> str:
    if dtype.kind == "f":
        # LLVM spells both widths as the bits of a double, which must be exact in the type.
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", dtype.type(number)).hex()
    if dtype.kind == "b":
        return "true" if number else "false"
    return str(wrap(number, dtype)) if dtype.kind in "iu" else "null"


def _constant(number: Any, dtype: DType, lanes: int) -> str:
    scalar = type_name(dtype)
    if isinstance(number, tuple):
        return "<" + ", ".join([f"{scalar} {_number(x, dtype)}" for x in number]) + ">"
    return _number(number, dtype) if lanes == 1 else f"splat ({scalar} {_number(number, dtype)})"


@functools.lru_cache(maxsize=256)
def _order(lanes: tuple[int, ...]) -> str:
    return f"{type_name(INT32, len(lanes))} {_constant(lanes, INT32, len(lanes))}"


class FunctionWriter:
    """This writes one function. The method `_op` writes an operation, and returns its name."""

    exported = "external"
    steps_addresses = True
    """If so, innermost loops count in bytes, so that LLVM needs no loop strength reduction."""

    def __init__(self, function: Function, declarations: dict[str, str]) -> None:
        self.function = function
        self.declarations = declarations
        self.names = {value: f"%p{value.attribute}" for value in function.parameters}
        self.stack_slots: list[str] = []
        self.lines: list[str] = []
        self.label = "entry"
        self.exits: list[str] = []
        self.counters: dict[Value, tuple[str, set[int]]] = {}
        """This holds each loop's label, and the multiples of its counter that are in use."""
        self.stepped: Value | None = None
        """This is the latest loop that may have an induction variable for each stride."""
        self.count = 0

    def write(self) -> str:
        self.write_block(self.function.body)
        self.lines.append("ret void" if self.function.result[0] == VOID else "unreachable")
        parameters = ", ".join(map(self.typed, self.function.parameters))
        linkage = self.exported if self.function.exported else "internal"
        result = type_name(*self.function.result)
        head = f"define {linkage} {result} @{self.function.name}({parameters}) nounwind {{"
        return "\n".join([head, "entry:", *self.stack_slots, *self.lines, "}"])

    def write_block(self, block: Sequence[Value]) -> None:
        for value in block:
            if value.op in ARITHMETIC or value.op in COMPARISONS:
                self.names[value] = self.arithmetic(value)
            else:
                self.names[value] = getattr(self, f"_{value.op}")(value, *value.operands)

    def name(self, value: Value) -> str:
        name = self.names.get(value)
        if name is None:
            if value.op == "symbol":
                name = f"@{value.attribute}"
                self.declarations.setdefault(name, f"{name} = external global i8")
            elif value.op == "loop":
                name = self.multiple(value, 1)
            else:
                assert value.op == "constant", f"{value.op} is used before it is defined"
                name = _constant(value.attribute, value.dtype, value.lanes)
            self.names[value] = name
        return name

    def typed(self, value: Value) -> str:
        return f"{type_name(value.dtype, value.lanes)} {self.names.get(value) or self.name(value)}"

    def fresh(self, prefix: str) -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def assign(self, text: str) -> str:
        name = f"%{len(self.lines)}"  # LLVM reads numbers more quickly than names.
        self.lines.append(f"{name} = {text}")
        return name

    def do(self, text: str) -> str:
        self.lines.append(text)
        return ""

    def jump(self, branch: str, label: str) -> str:
        """End the current basic block with `branch`, and start the block `label`."""
        self.label = label
        return self.do(f"{branch}\n{label}:")

    def join(self, target: str, label: str) -> str:
        """Go on at `target`, unless the basic block is dead and empty, and start `label`."""
        branch = f"br label %{target}"
        if self.label.startswith("dead") and self.lines[-1].endswith(f"{self.label}:"):
            branch = self.lines.pop().partition("\n")[0]
        return self.jump(branch, label)

    def invoke(self, result: str, callee: str, arguments: Sequence[str]) -> str:
        """Call a function. Each argument is a type and a name."""
        if callee[0] == "@" and not self.declarations.get(callee, "").startswith("declare"):
            types = [x[: x.index(">") + 1] if x[0] == "<" else x.split()[0] for x in arguments]
            self.declarations[callee] = f"declare {result} {callee}({', '.join(types)})"
        text = f"call {result} {callee}({', '.join(arguments)})"
        return self.do(text) if result == "void" else self.assign(text)

    # Arithmetic

    def arithmetic(self, value: Value) -> str:
        """Write an operation as the instruction or the intrinsic that suits its operands' type."""
        op, first = value.op, value.operands[0]
        kind, type = first.dtype.kind, type_name(first.dtype, first.lanes)
        if op in _INSTRUCTIONS:
            instruction = _INSTRUCTIONS[op][0 if kind == "f" else 1 if kind == "i" else 2]
            a, b = value.operands
            name = self.assign(f"{instruction} {type} {self.name(a)}, {self.name(b)}")
            if instruction != "fdiv" or value.lanes == 1:
                return name
            # LLVM 20 clears a quotient's lanes by clearing its operands', and so makes 0 / 0.
            fence = f"@llvm.arithmetic.fence.{_suffix(value.dtype, value.lanes)}"
            return self.invoke(type, fence, [f"{type} {name}"])
        if op == "neg":
            spelling = f"fneg {type}" if kind == "f" else f"sub {type} zeroinitializer,"
            return self.assign(f"{spelling} {self.name(first)}")
        if op in _AVX512_SCALING:
            return self.scaling(value)
        intrinsic = _INTRINSICS.get(op, op)
        arguments = [self.typed(x) for x in value.operands]
        if kind != "f":
            intrinsic = intrinsic.removeprefix("f")
            arguments.append("i1 false")  # defined for the least integer too
        callee = f"@llvm.{intrinsic}.{_suffix(first.dtype, first.lanes)}"
        return self.invoke(type, callee, arguments)

    def scaling(self, value: Value) -> str:
        type, width = type_name(value.dtype, value.lanes), 8 * value.dtype.itemsize * value.lanes
        instruction, *options = _AVX512_SCALING[value.op]
        arguments = [*map(self.typed, value.operands), *options, f"{type} poison"]
        arguments.append(f"i{max(value.lanes, 8)} -1")  # every lane
        if width == 512 and value.op != "inverse_root":
            arguments.append("i32 4")  # the usual rounding
        suffix = f"p{'s' if value.dtype == FLOAT32 else 'd'}.{width}"
        return self.invoke(type, f"@llvm.x86.avx512.{instruction}.{suffix}", arguments)

    def _select(self, value: Value, *operands: Value) -> str:
        return self.assign(f"select {', '.join(map(self.typed, operands))}")

    def _convert(self, value: Value, x: Value) -> str:
        return self.convert(self.name(x), x.dtype, value.dtype, value.lanes)

    def convert(self, name: str, source: DType, target: DType, lanes: int) -> str:
        def cast(instruction: str, to: DType = target) -> str:
            operand = f"{type_name(source, lanes)} {name}"
            return self.assign(f"{instruction} {operand} to {type_name(to, lanes)}")

        wider = target.itemsize > source.itemsize or source == BOOL
        if target.kind == "f":
            if source.kind == "f":
                return cast("fpext" if wider else "fptrunc")
            return cast("sitofp" if source.kind == "i" else "uitofp")
        if source.kind == "f":
            # As C compilers do for NumPy, go through a signed type where one holds the target.
            through = INT32 if target.itemsize < 4 else INT64 if target == UINT32 else target
            converted = cast("fptosi" if through.kind == "i" else "fptoui", through)
            frozen = self.assign(f"freeze {type_name(through, lanes)} {converted}")
            return self.convert(frozen, through, target, lanes)
        if wider:
            return cast("sext" if source.kind == "i" else "zext")
        return cast("trunc") if target.itemsize < source.itemsize else name

    def _bitcast(self, value: Value, x: Value) -> str:
        cast = "inttoptr" if value.dtype == POINTER else "bitcast"
        cast = "ptrtoint" if x.dtype == POINTER else cast
        return self.assign(f"{cast} {self.typed(x)} to {type_name(value.dtype, value.lanes)}")

    # Lanes

    def _splat(self, value: Value, x: Value) -> str:
        type = type_name(value.dtype, value.lanes)
        first = self.assign(f"insertelement {type} poison, {self.typed(x)}, i32 0")
        order = f"{type_name(INT32, value.lanes)} zeroinitializer"
        return self.assign(f"shufflevector {type} {first}, {type} poison, {order}")

    def _shuffle(self, value: Value, a: Value, b: Value) -> str:
        order = _order(value.attribute)
        return self.assign(f"shufflevector {self.typed(a)}, {self.typed(b)}, {order}")

    def _extract(self, value: Value, x: Value) -> str:
        return self.assign(f"extractelement {self.typed(x)}, i32 {value.attribute}")

    def _insert(self, value: Value, x: Value, item: Value) -> str:
        operands = f"{self.typed(x)}, {self.typed(item)}"
        return self.assign(f"insertelement {operands}, i32 {value.attribute}")

    def _any(self, value: Value, x: Value) -> str:
        bits = self.assign(f"bitcast {self.typed(x)} to i{x.lanes}")
        return self.assign(f"icmp ne i{x.lanes} {bits}, 0")

    # Memory, in which a bool is a byte

    def _offset(self, value: Value, pointer: Value, count: Value) -> str:
        base, size = self.typed(pointer), value.attribute
        if count is self.stepped and size > _LARGEST_SCALE:
            return self.assign(f"getelementptr i8, {base}, i64 {self.multiple(count, size)}")
        return self.assign(f"getelementptr [{size} x i8], {base}, {self.typed(count)}")

    def masked(self, action: str, dtype: DType, lanes: int, pointer: Value) -> str:
        if pointer.lanes == 1:
            return f"@llvm.masked.{action}.{_suffix(dtype, lanes)}.p0"
        action = "gather" if action == "load" else "scatter"
        return f"@llvm.masked.{action}.{_suffix(dtype, lanes)}.v{lanes}p0"

    def mask(self, mask: Value | None, lanes: int) -> str:
        return f"<{lanes} x i1> splat (i1 true)" if mask is None else self.typed(mask)

    def alignment(self, moved: Value) -> int:
        return moved.dtype.itemsize

    def promises(self, load: Value) -> str:
        return f"align {self.alignment(load)}"

    def _load(self, value: Value, pointer: Value, mask: Value | None = None) -> str:
        dtype, lanes = UINT8 if value.dtype == BOOL else value.dtype, value.lanes
        type = type_name(dtype, lanes)
        if mask is None and pointer.lanes == 1:
            name = self.assign(f"load {type}, {self.typed(pointer)}, {self.promises(value)}")
        else:
            arguments = [self.typed(pointer), f"i32 {dtype.itemsize}", self.mask(mask, lanes)]
            callee = self.masked("load", dtype, lanes, pointer)
            name = self.invoke(type, callee, [*arguments, f"{type} zeroinitializer"])
        if value.dtype == BOOL:
            return self.assign(f"icmp ne {type} {name}, zeroinitializer")
        return name

    def _store(self, value: Value, pointer: Value, x: Value, mask: Value | None = None) -> str:
        dtype, name = x.dtype, self.name(x)
        if dtype == BOOL:
            dtype, name = UINT8, self.convert(name, BOOL, UINT8, x.lanes)
        arguments = [f"{type_name(dtype, x.lanes)} {name}", self.typed(pointer)]
        if mask is None and pointer.lanes == 1:
            return self.do(f"store {', '.join(arguments)}, align {self.alignment(x)}")
        arguments += [f"i32 {dtype.itemsize}", self.mask(mask, x.lanes)]
        return self.invoke("void", self.masked("store", dtype, x.lanes, pointer), arguments)

    def _prefetch(self, value: Value, pointer: Value) -> str:
        for_reading, second_level, data = "i32 0", "i32 2", "i32 1"
        arguments = [self.typed(pointer), for_reading, second_level, data]
        return self.invoke("void", "@llvm.prefetch.p0", arguments)

    def stack_slot(self, type: str) -> str:
        name = self.fresh("%s")
        self.stack_slots.append(f"{name} = alloca {type}")
        return name

    def _allocate(self, value: Value) -> str:
        return self.stack_slot(f"[{value.attribute} x i8], align 64")

    def _variable(self, value: Value) -> str:
        return self.stack_slot(type_name(*value.attribute))

    def _get(self, value: Value, slot: Value) -> str:
        return self.assign(f"load {type_name(value.dtype, value.lanes)}, {self.typed(slot)}")

    def _set(self, value: Value, slot: Value, x: Value) -> str:
        return self.do(f"store {self.typed(x)}, {self.typed(slot)}")

    def _atomic(self, value: Value, pointer: Value, *operands: Value) -> str:
        action, place = value.attribute, self.typed(pointer)
        values = ", ".join(map(self.typed, operands))
        if action == "load":
            return self.assign(f"load atomic i64, {place} acquire, align 8")
        if action == "store":
            return self.do(f"store atomic {values}, {place} release, align 8")
        if action == "compare_exchange":
            pair = self.assign(f"cmpxchg {place}, {values} acq_rel acquire")
            return self.assign(f"extractvalue {{i64, i1}} {pair}, 0")
        update = "xchg" if action == "exchange" else action
        return self.assign(f"atomicrmw {update} {place}, {values} acq_rel")

    # Control

    def _call(self, value: Value, callee: Value, *arguments: Value) -> str:
        result = type_name(value.dtype, value.lanes)
        return self.invoke(result, self.name(callee), [self.typed(x) for x in arguments])

    def multiple(self, loop: Value, step: int) -> str:
        """Return the name of an induction variable of the loop that goes up by `step`."""
        body, steps = self.counters[loop]
        steps.add(step)
        return f"%{body}.by{step}"

    def _loop(self, value: Value, count: Value) -> str:
        """Write a loop that tests at its end, with a phi for each induction variable in use."""
        body, latch, end = self.fresh("loop"), self.fresh("next"), self.fresh("end")
        type, before, steps = type_name(value.dtype), self.label, set[int]()
        self.counters[value] = body, steps
        is_innermost = all(x.op != "loop" for x in value.blocks[0])
        if self.steps_addresses and is_innermost and count.op == "constant" and type == "i64":
            self.stepped = value
        if count.op == "constant" and count.attribute > 0:
            self.jump(f"br label %{body}", body)
        else:
            runs = self.assign(f"icmp sgt {self.typed(count)}, 0")
            self.jump(f"br i1 {runs}, label %{body}, label %{end}", body)
        head = len(self.lines) - 1
        self.write_loop_body(value, end)
        self.jump(f"br label %{latch}", latch)
        for step in sorted(steps) or [1]:
            name = f"%{body}.by{step}"
            self.lines[head] += f"\n{name} = phi {type} [0, %{before}], [{name}.next, %{latch}]"
            self.do(f"{name}.next = add nuw nsw {type} {name}, {step}")
        limit = self.name(count) if step == 1 else int(count.attribute) * step
        again = self.assign(f"icmp ne {type} {name}.next, {limit}")
        return self.jump(f"br i1 {again}, label %{body}, label %{end}", end)

    def _forever(self, value: Value) -> str:
        body, end = self.fresh("loop"), self.fresh("end")
        self.jump(f"br label %{body}", body)
        self.write_loop_body(value, end)
        return self.jump(f"br label %{body}", end)

    def write_loop_body(self, loop: Value, end: str) -> None:
        self.exits.append(end)
        self.write_block(loop.blocks[0])
        self.exits.pop()

    def _leave(self, value: Value) -> str:
        return self.jump(f"br label %{self.exits[-1]}", self.fresh("dead"))

    def _return(self, value: Value, result: Value | None = None) -> str:
        returned = "void" if result is None else self.typed(result)
        return self.jump(f"ret {returned}", self.fresh("dead"))

    def _when(self, value: Value, condition: Value) -> str:
        then, end = self.fresh("then"), self.fresh("end")
        otherwise = self.fresh("else") if value.blocks[1:] else end
        odds = ', !prof !{!"branch_weights", i32 1, i32 2000}' if value.attribute else ""
        self.jump(f"br {self.typed(condition)}, label %{then}, label %{otherwise}{odds}", then)
        for block, following in zip(value.blocks, (otherwise, end), strict=False):
            self.write_block(block)
            self.join(end, following)
        return ""


def emit(module: Module, writer: type[FunctionWriter] = FunctionWriter) -> str:
    """Return the module as LLVM IR, with the tables and declarations that it uses."""
    if is_checking():
        check(module)
    declarations: dict[str, str] = {}
    parts = [writer(function, declarations).write() for function in module.functions.values()]
    for name in filter(lambda name: f"@{name}" in declarations, module.tables):
        table = module.tables[name]
        escaped = "\\" + table.tobytes().hex("\\")
        parts.append(f'@{name} = internal constant [{table.nbytes} x i8] c"{escaped}", align 64')
    for name in (*module.functions, *module.tables):
        declarations.pop(f"@{name}", None)
    return "\n".join([*parts, *declarations.values()])
