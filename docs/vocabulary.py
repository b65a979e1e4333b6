"""Writes vocabulary.md, the list of public names, from the code."""

import inspect
import pkgutil
import textwrap
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np

import tracer
import tracer.numpy as tnp

INTRODUCTION = """\
<!-- Written by `make docs`. -->

# Vocabulary

These are all the public names. They mean what they mean in JAX, NumPy and SciPy, but for the
[differences](jax.md), and `help()` gives each signature. An option that is not supported raises."""


def public(module: ModuleType) -> dict[str, object]:
    names = getattr(module, "__all__", dir(module))
    return {name: getattr(module, name) for name in names if not name.startswith("_")}


def listing(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 100)


def numpy_sections(names: set[str]) -> Iterator[str]:
    """A section for each module of `tracer.numpy`, and one for what is NumPy's own."""
    for found in pkgutil.iter_modules(tnp.__path__):
        module = import_module(f"tracer.numpy.{found.name}")
        exported = {
            name
            for name in names.intersection(getattr(module, "__all__", ()))
            if getattr(module, name) is getattr(tnp, name)
        }
        if exported and module not in (tnp.fft, tnp.linalg):
            yield from (f"### {found.name.replace('_', ' ').capitalize()}", listing(exported))
            names -= exported
    yield from ("### Constants and types", listing(names))


def namespace_sections(title: str, module: ModuleType) -> Iterator[str]:
    members = public(module)
    if names := {name for name, value in members.items() if not inspect.ismodule(value)}:
        yield f"## {title}"
        yield from numpy_sections(names) if module is tnp else [listing(names)]
    # Without `__all__`, a package's submodules are its private parts.
    for name in ["fft", "linalg"] if module is tnp else sorted(getattr(module, "__all__", ())):
        if inspect.ismodule(members[name]):
            yield from namespace_sections(f"{title}.{name}", getattr(module, name))


def page() -> str:
    members = {"at", "block_until_ready", "devices", "weak", *dir(np.ndarray)}.intersection(
        dir(tracer.Array)
    )
    usable = [
        name for name in members if not name.startswith("_") and name not in tnp.methods.IN_PLACE
    ]
    parts = [INTRODUCTION, *namespace_sections("tracer", tracer), "## tracer.Array"]
    parts += ["Besides the operators and indexing, an array has:", listing(usable)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    (Path(__file__).parent / "reference" / "vocabulary.md").write_text(page(), "utf-8")
