"""Turns a kernel module into PTX, which the driver compiles for its GPU."""

import functools
from collections.abc import Mapping

import llvmlite.binding as llvm

from tracer.core.dtypes import BOOL, FLOAT32

from ...codegen.kernel_ir import Module, Value
from ...codegen.llvm_emitter import FunctionWriter, emit, type_name
from ...codegen.llvm_pipeline import compiling, prepared
from ..target import THREADS, VECTOR_BYTES, Target

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

# The oldest PTX that has each capability's instructions, so that old drivers load it.
_PTX_VERSIONS = {75: 63, 80: 70, 90: 78}
_UPDATES = {
    "add": {"f": "fadd", "i": "add", "u": "add"},
    "maximum": {"i": "max", "u": "umax"},
    "minimum": {"i": "min", "u": "umin"},
}


class _KernelWriter(FunctionWriter):
    """Pointers are generic, and LLVM infers each one's address space from where it was made."""

    exported = "ptx_kernel"
    steps_addresses = False

    def alignment(self, moved: Value) -> int:
        return moved.dtype.itemsize * moved.lanes

    def promises(self, load: Value) -> str:
        return super().promises(load) + (", !invariant.load !{}" if load.attribute else "")

    def _load(self, value: Value, pointer: Value, mask: Value | None = None) -> str:
        """One condition masks all lanes. The driver turns so short a branch into a predicate."""
        if mask is None:
            return super()._load(value, pointer)
        before, inside, end = self.label, self.fresh("load"), self.fresh("end")
        self.jump(f"br {self.typed(mask)}, label %{inside}, label %{end}", inside)
        loaded = super()._load(value, pointer)
        self.jump(f"br label %{end}", end)
        ways = f"[{loaded}, %{inside}], [zeroinitializer, %{before}]"
        return self.assign(f"phi {type_name(value.dtype, value.lanes)} {ways}")

    def _load_afresh(self, value: Value, pointer: Value) -> str:
        return self.assign(f"load volatile i64, {self.typed(pointer)}, align 8")

    def _special(self, value: Value) -> str:
        return self.invoke("i32", f"@llvm.nvvm.read.ptx.sreg.{value.attribute}", [])

    def _global(self, value: Value, address: Value) -> str:
        pointer = self.assign(f"inttoptr {self.typed(address)} to ptr addrspace(1)")
        return self.assign(f"addrspacecast ptr addrspace(1) {pointer} to ptr")

    def _shared(self, value: Value) -> str:
        if not value.attribute:
            return ""
        name, memory = f"@{self.function.name}_shared", f"[{value.attribute} x i8] undef"
        definition = f"{name} = internal addrspace(3) global {memory}, align {VECTOR_BYTES}"
        self.declarations[name] = definition
        return self.assign(f"addrspacecast ptr addrspace(3) {name} to ptr")

    def _update(self, value: Value, pointer: Value, x: Value) -> str:
        action = _UPDATES[value.attribute][x.dtype.kind]
        return self.assign(f"atomicrmw {action} {self.typed(pointer)}, {self.typed(x)} monotonic")

    def _compare_exchange(self, value: Value, *operands: Value) -> str:
        pair = self.assign(f"cmpxchg {', '.join(map(self.typed, operands))} monotonic monotonic")
        return self.assign(
            f"extractvalue {{{type_name(value.dtype)}, {type_name(BOOL)}}} {pair}, 0"
        )

    def _follow(self, value: Value) -> str:
        return self.do('call void asm sideeffect "griddepcontrol.wait;", "~{memory}"()')

    def _multiply_tiles(self, value: Value, *operands: Value) -> str:
        record = f"{{{', '.join([type_name(FLOAT32)] * value.lanes)}}}"
        arguments = [self.typed(x) for x in operands]
        totals = self.invoke(record, "@llvm.nvvm.mma.m16n8k8.row.col.tf32", arguments)
        type, vector = type_name(FLOAT32, value.lanes), "poison"
        for lane in range(value.lanes):
            total = self.assign(f"extractvalue {record} {totals}, {lane}")
            vector = self.assign(f"insertelement {type} {vector}, float {total}, i32 {lane}")
        return vector


@functools.cache
def _machine(capability: int) -> llvm.TargetMachine:
    """The driver compiles PTX for any later GPU, so only what we use of a capability matters."""
    known = max(level for level in _PTX_VERSIONS if level <= capability)
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    return target.create_target_machine(f"sm_{known}", f"+ptx{_PTX_VERSIONS[known]}", opt=2)


def llvm_text(module: Module, residents: Mapping[str, int]) -> str:
    """Return the LLVM IR, with a note of how many blocks of each kernel must fit a multiprocessor.
    Not told that, the driver would spill registers and put off loads to fit more."""
    notes = [
        f'!{{ptr @{name}, !"maxntidx", i32 {THREADS}, !"minctasm", i32 {count}}}'
        for name, count in residents.items()
    ]
    lines = [f"!{number} = {note}" for number, note in enumerate(notes)]
    listed = ", ".join(f"!{number}" for number in range(len(notes)))
    return "\n".join([emit(module, _KernelWriter), *lines, f"!nvvm.annotations = !{{{listed}}}"])


def ptx_of(text: str, target: Target) -> str:
    with compiling():
        machine = _machine(target.capability)
        with prepared(text, machine) as parsed:
            return str(machine.emit_assembly(parsed))
