"""`Layer`: an immutable pytree, whose arrays and sub-layers are found when it is built."""

from __future__ import annotations

import abc
import ast
import contextlib
import copy
import dataclasses
import functools
import inspect
import math
import operator
import re
import textwrap
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence, ValuesView
from types import CodeType, FunctionType, MethodType
from typing import Any, Self

import numpy as np

from tracer.core import tree
from tracer.core.array import Array
from tracer.core.graph import Type
from tracer.core.tracing import to_array
from tracer.jit.names import names_of
from tracer.nn.training import TRAINING, State, TrainingCall, is_state, training_call
from tracer.numpy.promotion import ArrayLike
from tracer.random.keys import checked_key
from tracer.transforms.arguments import name_of
from tracer.transforms.inspection import ShapeDtypeStruct


class _Layout:
    """A layout is all of a layer but its children. Equal ones are shared, for `jit` to compare."""

    def __init__(self, kind: type[Layer], names: tuple[str, ...], static: dict[str, Any]) -> None:
        self.kind, self.names, self.static = kind, names, static
        self.key = kind, names, *[(name, _static_key(static[name])) for name in sorted(static)]
        self._hash = hash(self.key)

    def build(self, children: Sequence[Any]) -> Any:
        layer = _allocate(self.kind)
        attributes = layer.__dict__
        attributes.update(self.static)
        attributes.update(zip(self.names, children))  # noqa: B905 (a keyword doubles its cost)
        _set_parts(layer, (children, self))
        return layer

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Layout) and self.key == other.key

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return _layout, (self.kind, self.names, self.static)

    def __repr__(self) -> str:
        return repr(self.static)


_layouts: weakref.WeakValueDictionary[Hashable, _Layout] = weakref.WeakValueDictionary()


def _layout(kind: type[Layer], names: tuple[str, ...], static: dict[str, Any]) -> _Layout:
    layout = _Layout(kind, names, static)
    return _layouts.setdefault(layout.key, layout)


def _static_key(value: Any) -> Hashable:
    """Return `static_key`, but with equal keys for lambdas or partials that are made alike."""
    if isinstance(value, FunctionType) and not value.__closure__:
        defaults = tree.static_key((value.__defaults__, value.__kwdefaults__))
        return id(value.__code__), id(value.__globals__), defaults
    if type(value) is functools.partial:
        return _static_key(value.func), tree.static_key((value.args, value.keywords))
    return tree.static_key(value)


class _Sealing(abc.ABCMeta):
    """This metaclass seals a layer when its outermost `__init__` returns."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        layer = super().__call__(*args, **kwargs)
        sealed = _sealed(cls, vars(layer))
        vars(layer).update(vars(sealed))
        _set_parts(layer, sealed._parts)
        return layer

    @property
    def __signature__(cls) -> inspect.Signature:
        _, *parameters = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
        return inspect.Signature(parameters)


class Layer(metaclass=_Sealing):
    """Every layer derives from this class, sets attributes in `__init__`, and writes `__call__`.

    It is a pytree. Attributes that hold arrays, `State` or layers, in containers too, are its
    children; the others are static. `model(x)` is inference, and `model.train(x)` is training.
    """

    __slots__ = ("__dict__", "__weakref__", "_parts")
    _parts: tuple[Sequence[Any], _Layout]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        tree.register_node(cls, operator.attrgetter("_parts"), _Layout.build)
        tree.name_children(cls, operator.attrgetter("names"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} needs a `__call__` method.")

    def train(self, /, *args: Any, key: ArrayLike = None, **kwargs: Any) -> tuple[Any, Self]:
        """Call the model in training mode. Return its output, and the model with its new `State`.

        `key` is needed if a layer draws random numbers, and should be new at each step.
        """
        model = tree.map(lambda leaf: leaf, self)
        call = TrainingCall(list(_nodes(model)), None if key is None else checked_key("train", key))
        with TRAINING.set_to(call):
            output = model(*args, **kwargs)
        if call.unkept:
            raise RuntimeError(
                f"{type(self).__name__} calls `train` on a {call.unkept} while it is being trained "
                "itself, and drops the new State.\nWrite `layer(x)`, which trains already, or "
                "give the layer that `train` returns to `layer.keep_state`."
            )
        if call.has_updates and (outer := TRAINING.value):
            outer.unkept = type(self).__name__
        return output, model

    def infer(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the layer for inference, even from a model that is being trained."""
        with TRAINING.set_to(False):
            return self(*args, **kwargs)

    @property
    def is_training(self) -> bool:
        """Tell `__call__` whether the call comes from `train`."""
        mode = TRAINING.value
        if mode is None and any(x and id(self) in x.nodes for x in TRAINING.open_contexts[:]):
            raise RuntimeError(
                f"{type(self).__name__} is being trained, but was called on another thread than "
                "`train` was.\nCall a model's layers on the thread that calls the model."
            )
        return bool(mode)

    def next_key(self) -> Array:
        """Return a key that no other use gets. This is for `__call__`, while training."""
        return training_call("next_key").next_key(type(self).__name__)

    def keep_state(self, trained: Self) -> None:
        """Take the `State` from this layer's `train`. This is for `__call__`, while training."""
        call = training_call("keep_state")
        states, structure = tree.flatten(self, is_state)
        for old, new in zip(states, structure.flatten_up_to(trained), strict=True):
            if is_state(old):
                old.update(new.value)
        call.unkept = None

    def replace(self, /, **changes: Any) -> Self:
        """Return a copy with other values for some attributes. `__init__` does not run again."""
        children, layout = self._parts
        attributes = dict(zip(layout.names, children, strict=True)) | layout.static
        for name, value in changes.items():
            if name not in attributes:
                raise AttributeError(
                    f"{type(self).__name__} has no attribute `{name}` to replace.\n"
                    f"It has {', '.join(attributes) or 'none'}."
                )
            stays_state = is_state(attributes[name]) and not is_state(value)
            attributes[name] = State(value) if stays_state else value
        return _sealed(type(self), attributes, layout.names)

    def replace_at(self, path: str, value: Any) -> Self:
        """Return a copy with `value` at a path such as `.layers[0].weight` or `layers.0.weight`."""
        steps = [
            ast.literal_eval(subscript) if subscript else int(name) if name.isdecimal() else name
            for subscript, name in re.findall(r"""\[('.*?'|".*?"|.*?)\]|([^.\[]+)""", path)
        ]
        return _replaced(self, steps, value)

    @property
    def parameter_count(self) -> int:
        """Count the numbers that an optimiser trains: those of all arrays outside `State`."""
        return sum(math.prod(x.shape) for x in tree.leaves(self, is_state) if hasattr(x, "shape"))

    def __setattr__(self, name: str, value: Any) -> None:
        self._require_unsealed(name)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        self._require_unsealed(name)
        object.__delattr__(self, name)

    def _require_unsealed(self, name: str) -> None:
        if hasattr(self, "_parts"):
            raise AttributeError(
                f"A {type(self).__name__} cannot be changed once it is built.\n"
                f"`layer.replace({name}=...)` gives a changed copy. What training itself changes "
                "belongs in an `nn.State`."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        children, layout = self._parts
        return _Layout.build, (layout, children)

    def __repr__(self) -> str:
        return _lines(self)


_SORTED_DICTS = dict, defaultdict
_allocate = object.__new__
_set_parts = vars(Layer)["_parts"].__set__


def _is_node(value: Any) -> bool:
    return isinstance(value, Layer | State)


def _nodes(value: Any) -> Iterator[Layer | State]:
    """Yield the layers and states in `value`, at any depth."""
    for node in filter(_is_node, tree.leaves(value, _is_node)):
        yield node
        if isinstance(node, Layer):
            yield from _nodes(node._parts[0])


def _sealed(kind: Any, attributes: dict[str, Any], known: Collection[str] = ()) -> Any:
    """Build a layer with these attributes. The `known` ones are children, whatever they hold."""
    given, children, static = {}, {}, {}
    for name, value in attributes.items():
        subject = f"The attribute `{name}` of {kind.__name__}"
        leaves = tree.leaves(value, _is_node)
        others = [x for x in leaves if not isinstance(x, Array | np.ndarray | Layer | State)]
        if name in known or len(others) < len(leaves):
            if name not in known and (odd := [x for x in others if not callable(x)]):
                raise TypeError(
                    f"{subject} holds {odd[0]!r:.40} among arrays or layers.\n"
                    "Give it an attribute of its own, where it is static, or make it an array."
                )
            given[f".{name}"], children[name] = value, _as_children(value)
            continue
        try:
            hash(_static_key(value))
        except TypeError:
            raise TypeError(
                f"{subject} is static, so it must be hashable, got {value!r:.60}.\n"
                "Use numbers, strings, functions, containers or dataclasses."
            ) from None
        if any(tree.leaves(layer) for layer in _layers_within(leaves)):
            raise TypeError(
                f"{subject} holds a layer in a container that is no pytree, so that layer would "
                "never be trained.\nUse a list, a tuple, a plain dict or a registered dataclass."
            )
        for function in filter(callable, leaves):
            _require_no_hidden_layer(function)
        static[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
    require_unshared(kind.__name__, given)
    return _layout(kind, tuple(children), static).build(tuple(children.values()))


def require_unshared(owner: str, parts: dict[str, Any]) -> None:
    """Raise if a trained array is in two places among `parts`, whose keys are their paths."""
    places: dict[int, str] = {}
    for name, part in parts.items():
        leaves, structure = tree.flatten(part, is_state)
        for path, leaf in zip(tree.leaf_paths(structure), leaves, strict=True):
            if not isinstance(leaf, Array | np.ndarray):
                continue
            if id(leaf) in places:
                raise ValueError(
                    f"{owner} needs each layer and array in one place, but `{places[id(leaf)]}` "
                    f"is also `{name}{path}`, and the two would be trained apart.\nTo share "
                    "weights, keep them in one attribute of a Layer, and use that twice in "
                    "`__call__`. For two that start alike, `copy.deepcopy` one."
                )
            places[id(leaf)] = name + path


def _layers_within(values: Iterable[Any]) -> Iterator[Layer]:
    """Yield the layers among these values, and in their containers and dataclasses of any kind."""
    for value in values:
        if isinstance(value, Layer):
            yield value
        elif isinstance(value, dict | list | tuple | set | frozenset | ValuesView):
            yield from _layers_within(value.values() if isinstance(value, dict) else value)
        elif fields := compared_fields(value):
            yield from _layers_within(fields.values())


def compared_fields(value: Any) -> dict[str, Any] | None:
    """Return the fields by which a dataclass is compared, or None for any other value."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return None
    return {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value) if x.compare}


def _require_no_hidden_layer(function: Any) -> None:
    for layer in _layers_used(function):
        # One that is not sealed is still being built: the function has closed over `self`.
        if not hasattr(layer, "_parts") or tree.leaves(layer):
            raise TypeError(
                f"The function `{name_of(function)}` uses a {type(layer).__name__} that it hides "
                "from the model, so that layer would never be trained.\nWrite a Layer that has it "
                "as an attribute. If it is meant to stay as it is, call `layer.infer`."
            )


def _layers_used(function: Any) -> Iterator[Layer]:
    """Yield the layers that a function is bound to or names, other than to call `infer`."""
    function = inspect.unwrap(function)
    used: list[Any] = []
    if isinstance(function, functools.partial):
        yield from _layers_used(function.func)
        used = [*function.args, *function.keywords.values()]
    elif isinstance(function, MethodType) and function.__name__ != "infer":
        used = [function.__self__]
    elif isinstance(function, FunctionType):
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, steps in _outer_variables(code):
            if "infer" in steps:
                continue
            with contextlib.suppress(KeyError, ValueError):  # It is not bound yet.
                value = cells[name].cell_contents if name in cells else function.__globals__[name]
                is_attribute = steps and isinstance(value, Layer)
                used.append(vars(value).get(steps[0], value) if is_attribute else value)
    yield from (value for value in [function, *used] if isinstance(value, Layer))


def _outer_variables(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Yield each use of a global or a closure variable, by the code or by that nested in it."""
    found = [(name, use) for name, uses in names_of(code).variables.items() for use in uses]
    for nested in code.co_consts:
        found += _outer_variables(nested) if isinstance(nested, CodeType) else ()
    yield from (pair for pair in found if pair[0] not in code.co_cellvars)


def _as_children(value: Any) -> Any:
    """Return `value` with Arrays for NumPy's, layers for functions, and dicts that keep order."""

    def converted(part: Any) -> Any:
        if type(part) in _SORTED_DICTS:
            return tree.ChildDict({key: _as_children(item) for key, item in part.items()})
        return to_array(part) if isinstance(part, np.ndarray) else as_layer(part)

    return tree.map(
        converted, value, is_leaf=lambda x: isinstance(x, Layer) or type(x) in _SORTED_DICTS
    )


def _replaced(node: Any, steps: list[Any], value: Any) -> Any:
    """Return a copy of `node` that has `value` at the end of the path `steps`."""
    if not steps:
        return value
    step, *rest = steps
    if isinstance(node, Layer):
        # `replace` names an attribute that is missing.
        new = _replaced(vars(node)[step], rest, value) if step in vars(node) else value
        return node.replace(**{str(step): new})
    if isinstance(node, dict):
        changed = node.copy()  # A static one keeps its order.
        changed[step] = _replaced(node[step], rest, value)
        return changed
    children, structure = tree.flatten(node, lambda child: child is not node)
    keys = [key for route in tree.leaf_keys(structure) for key in route]
    if step not in keys and not (isinstance(node, list | tuple) and isinstance(step, int)):
        raise AttributeError(f"A {type(node).__name__} has no `{step}` to replace, only {keys}.")
    index = keys.index(step) if step in keys else step
    children[index] = _replaced(children[index], rest, value)
    return structure.unflatten(children)


class Lambda(Layer):
    """Wrap a plain function as a layer. It is static, so one function makes equal layers."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def as_layer(value: Any) -> Any:
    return Lambda(value) if callable(value) and not isinstance(value, Layer) else value


def _lines(value: Any, ending: str = "") -> str:
    """Format `value` on one line, or if it holds layers, with a line for each item."""
    if isinstance(value, Lambda):
        return name_of(value.function) + ending
    if isinstance(value, State):
        return f"State({_lines(value.value)}){ending}"
    note = ""
    if isinstance(value, Layer):
        children, layout = value._parts
        opening, closing = f"{type(value).__name__}(", ")"
        named = [*zip(layout.names, children, strict=True), *layout.static.items()]
        items = [(f"{name}=", item) for name, item in named]
        if [name for name, _ in named] == ["layers"] and isinstance(named[0][1], tuple):
            items = [("", item) for item in named[0][1]]
        if count := value.parameter_count:
            note = f"  # {count:,} parameter{'s' * (count != 1)}"
    elif isinstance(value, dict):
        opening, closing, items = "{", "}", [(f"{key!r}: ", x) for key, x in value.items()]
    elif isinstance(value, list | tuple):
        opening, closing = "[]" if isinstance(value, list) else "()"
        items = [("", item) for item in value]
    elif isinstance(value, Array | np.ndarray | ShapeDtypeStruct):
        return f"{Type(value.shape, value.dtype)}{ending}"
    else:
        return (name_of(value) if callable(value) else repr(value)) + ending
    if not any(isinstance(node, Layer) for node in _nodes([item for _, item in items])):
        inside = ", ".join(label + _lines(item) for label, item in items)
        comma = "," * (isinstance(value, tuple) and len(value) == 1)
        return f"{opening}{inside}{comma}{closing}{ending}{note}"
    inside = "\n".join(label + _lines(item, ",") for label, item in items)
    return f"{opening}{note}\n{textwrap.indent(inside, '  ')}\n{closing}{ending}"
