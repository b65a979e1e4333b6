"""Lets LLVM compile a program's first functions while Python is still writing the rest."""

from dataclasses import replace

from ...codegen.host import Target
from ...codegen.kernel_ir import Function, Module, Value
from ...runtime.native import Compilation
from ...runtime.thread_pool import thread_count

# In instructions. Each batch costs LLVM about as long as Python takes to write 300.
_FIRST_BATCH = 500
# LLVM is about so much slower than Python, and so ends one batch when the next is ready.
_GROWTH = 3


class Batches:
    """The object code of one module. Sizes alone decide where it is cut."""

    def __init__(self, target: Target, effort: int = 1) -> None:
        self._target, self._effort = target, effort
        self._started: list[Compilation] = []
        self._taken: set[Function] = set()
        self._waiting: list[Function] = []
        self._waiting_size, self._enough = 0, _FIRST_BATCH

    def take(self, module: Module, function: Function) -> None:
        """A function to which nothing more will be added."""
        self._waiting.append(function)
        self._waiting_size += _size(function.body)
        if self._waiting_size >= self._enough and thread_count() > 1:
            self._started.append(self._compilation(module, self._waiting))
            self._started[-1].start()
            self._taken.update(self._waiting)
            self._waiting, self._waiting_size, self._enough = [], 0, self._waiting_size * _GROWTH

    def finish(self, module: Module) -> list[bytes]:
        rest = [function for function in module.functions.values() if function not in self._taken]
        return [batch.code() for batch in (*self._started, self._compilation(module, rest))]

    def _compilation(self, module: Module, functions: list[Function]) -> Compilation:
        visible = {function.name: replace(function, exported=True) for function in functions}
        return Compilation(replace(module, functions=visible), self._target, self._effort)


def _size(block: list[Value]) -> int:
    return len(block) + sum(_size(inner) for value in block for inner in value.blocks)
