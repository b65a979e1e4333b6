"""A picture of a graph, which Graphviz lays out."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tracer import primitives as prim
from tracer.core.graph import Graph, Node, Var, format_param, graphs_in

MOST_NODES = 1000
"""Graphviz lays out this many nodes in seconds, and nobody can read more."""
_LONGEST_LINE = 48
# In rows of boxes. A few hundred longer arrows, as a deep gradient has, take Graphviz minutes.
_LONGEST_ARROW = 16
_SYMMETRIC = {"add", "mul", "maximum", "minimum", "equal", "not_equal", "bitwise_and", "bitwise_or"}
# These follow from the types, or from what is drawn.
_UNSHOWN = {"shape", "dtype", "consts", "carries", "name", "types", "value", "rule"}

_FONT = {"fontname": "Helvetica", "fontsize": "10"}
# The old ranking fails on frames that feed each other. The limits spare minutes of polishing.
_LAYOUT = {"newrank": "true", "nslimit": "2", "mclimit": "0.5", "ranksep": "0.3"}
_OPERATION = {"shape": "box", "style": "filled,rounded", "fillcolor": "white", "color": "#555555"}
_ARGUMENT = {"style": "filled", "fillcolor": "#cfe3f7"}
_RESULT = {"style": "filled", "fillcolor": "#d3ecd0"}
_DATA = {"style": "filled", "fillcolor": "#eeeeee"}
_MARK = {"shape": "ellipse", "style": "dotted", "width": "0.3", "height": "0.2"}
_BODY = {"style": "dashed", "color": "#555555", "labeljust": "l"}
_KERNEL = {"style": "filled,rounded", "fillcolor": "#fdeccb", "color": "#d9a441", "labeljust": "l"}


class Picture:
    """A picture shows itself in a notebook. `source` is its text in Graphviz's DOT language."""

    def __init__(
        self,
        graph: Graph,
        arguments: Sequence[str],
        results: Sequence[str],
        groups: Mapping[Var, str],
    ) -> None:
        """`groups` gives the title of a box in which to draw a value."""
        require_drawable(graph)
        self._drawing = _Artist(groups).draw(graph, arguments, results)
        self.source: str = self._drawing.source

    def svg(self) -> str:
        return self._render("svg").decode()

    _repr_svg_ = svg

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file whose name ends in .svg, .png, .pdf or .dot."""
        file = Path(path)
        kind = file.suffix.lower()[1:]
        if kind not in ("svg", "png", "pdf", "dot"):
            raise ValueError(
                f"A picture is saved as .svg, .png, .pdf or .dot, got {file.name!r}.\n"
                "End the name in one of those."
            )
        file.write_bytes(self.source.encode() if kind == "dot" else self._render(kind))

    def _render(self, kind: str) -> bytes:
        try:
            return bytes(self._drawing.pipe(format=kind, quiet=True))
        except _graphviz().ExecutableNotFound:
            raise RuntimeError(
                "Drawing a picture needs Graphviz's `dot` program, which is not on PATH.\n"
                "Install it with `apt install graphviz`, `brew install graphviz` or "
                "`conda install graphviz`. The picture's `.source`, and saving it as .dot, "
                "work without it."
            ) from None
        except _graphviz().CalledProcessError as error:
            raise RuntimeError(
                f"Graphviz could not lay the picture out: {error.stderr!r:.100}.\n"
                "Draw a smaller part of the function, or try a newer Graphviz."
            ) from None


def require_drawable(graph: Graph) -> None:
    if next(itertools.islice(_parts(graph), MOST_NODES, None), None):
        raise ValueError(
            f"A picture may have {MOST_NODES:,} arguments, operations and results, and this graph "
            "has more.\nDraw a part of the function, roll a Python loop into `lax.scan`, or print "
            "the graph."
        )


def _parts(graph: Graph) -> Iterator[Node | Var]:
    yield from (*graph.inputs, *graph.outputs)
    for node in graph.nodes:
        yield node
        for inner in node.subgraphs:
            yield from _parts(inner)


def _graphviz() -> Any:
    try:
        import graphviz
    except ImportError:
        raise ImportError(
            "A picture of a graph needs the `graphviz` package.\nRun `pip install graphviz`."
        ) from None
    return graphviz


def _label(*lines: object) -> str:
    """Return a label in which Graphviz finds no markup, escapes or entities."""

    def plain(line: str) -> str:
        line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
        line = line if len(line) <= _LONGEST_LINE else f"{line[: _LONGEST_LINE - 1]}…"
        return line.replace("\\", "\\\\").replace("&", "&amp;")

    label: str = _graphviz().nohtml("\\n".join(plain(str(line)) for line in lines if line))
    return label


def _settings(node: Node) -> list[str]:
    if node.primitive is prim.dot_p:  # As `einsum` would have it.
        a, b, out = ("".join(chr(ord("a") + n) for n in axes) for axes in node.params["labels"])
        return [f"{a},{b} → {out}"]
    return [
        f"{key}={format_param(value)}"
        for key, value in node.params.items()
        if key not in _UNSHOWN and value is not False and not graphs_in(value)
    ]


def _carries(node: Node, graph: Graph) -> Sequence[Var]:
    if "consts" not in node.params:  # Only loops have them.
        return ()
    return graph.inputs[node.params["consts"] :][: node.params.get("carries")]


class _Artist:
    def __init__(self, groups: Mapping[Var, str]) -> None:
        self.groups = groups
        self.numbers = itertools.count()
        self.root = _graphviz().Digraph(
            graph_attr={**_FONT, **_LAYOUT},
            node_attr={**_FONT, **_OPERATION, "height": "0.3", "margin": "0.1,0.04"},
            edge_attr={**_FONT, "fontsize": "8", "color": "#555555", "arrowsize": "0.6"},
        )
        self.boxes: dict[Var, str] = {}
        self.arrows: list[tuple[str, str, dict[str, str]]] = []
        """Each arrow comes after those that end where it starts."""
        self.literals: dict[Var, str] = {}
        """These numbers get no box, and are written where they are used."""

    def draw(self, graph: Graph, arguments: Sequence[str], results: Sequence[str]) -> Any:
        for var, name in zip(graph.inputs, arguments, strict=True):
            self.boxes[var] = self.box(self.root, _label(name, var.type), **_ARGUMENT)
        self.draw_nodes(self.root, graph)
        for var, name in zip(graph.outputs, results, strict=True):
            label = _label(name, self.literals.get(var), var.type)
            self.link(var, self.box(self.root, label, **_RESULT))
        self.draw_arrows()
        return self.root

    def draw_arrows(self) -> None:
        """Draw the arrows, but cut each long one, and give both of its ends a number."""
        rows: Counter[str] = Counter()
        for start, end, _ in self.arrows:
            rows[end] = max(rows[end], rows[start] + 1)
        first_use: dict[str, int] = {}
        for start, end, _ in self.arrows:
            first_use[start] = min(first_use.get(start, rows[end]), rows[end])
        marks: dict[str, str] = {}
        for start, end, style in self.arrows:
            # An argument is drawn just above its first use.
            if rows[end] - (rows[start] or first_use[start]) > _LONGEST_ARROW:
                if start not in marks:
                    marks[start] = f"#{len(marks) + 1}"
                    self.root.edge(start, self.box(self.root, marks[start], **_MARK))
                start = self.box(self.root, marks[start], **_MARK)
            self.root.edge(start, end, **style)

    def box(self, canvas: Any, label: str, **style: str) -> str:
        name = f"n{next(self.numbers)}"
        canvas.node(name, label, **style)
        return name

    def cluster(self, title: str, style: dict[str, str]) -> Any:
        name = f"cluster{next(self.numbers)}"
        return _graphviz().Digraph(name, graph_attr={"label": _label(title), **style})

    def link(self, var: Var, box: str, **style: str) -> None:
        if var in self.boxes:
            self.arrows.append((self.boxes[var], box, style))

    def draw_nodes(self, canvas: Any, graph: Graph) -> None:
        """Draw a box for each node but the literals, within that of its kernel if it has one."""
        kernels: dict[str, Any] = {}
        for node in graph.nodes:
            name = node.primitive.name
            if name == "constant" and not node.output.type.shape:
                self.literals[node.output] = f"{node.params['value'].item():.6g}"
            elif name in ("broadcast", "convert") and node.inputs[0] in self.literals:
                self.literals[node.output] = self.literals[node.inputs[0]]
            elif node.subgraphs:
                self.draw_holder(canvas, node)
            elif title := next(filter(None, map(self.groups.get, node.outputs)), None):
                if title not in kernels:
                    kernels[title] = self.cluster(title, _KERNEL)
                self.draw_operation(kernels[title], node)
            else:
                self.draw_operation(canvas, node)
        for kernel in kernels.values():
            canvas.subgraph(kernel)

    def draw_operation(self, canvas: Any, node: Node) -> None:
        name = node.primitive.name
        operands = [self.literals.get(var, "·") for var in node.inputs]
        call = name if set(operands) <= {"·"} else f"{name}({', '.join(operands)})"
        types = ", ".join(str(var.type) for var in node.outputs)
        box = self.box(canvas, _label(call, *_settings(node), types), **({} if operands else _DATA))
        is_numbered = operands.count("·") > 1 and name not in _SYMMETRIC
        for number, var in enumerate(node.inputs, 1):
            self.link(var, box, **({"label": f" {number}"} if is_numbered else {}))
        self.boxes.update(dict.fromkeys(node.outputs, box))

    def draw_holder(self, canvas: Any, node: Node) -> None:
        """Draw a loop, branch or call as a frame round its graphs, with a box for each result."""
        name, graphs = node.primitive.name, node.subgraphs
        frame = self.cluster(" ".join([node.params.get("name", name), *_settings(node)]), _BODY)
        exits = [self.box(frame, _label("out", var.type), **_DATA) for var in node.outputs]
        decision = {"cond": "which branch?", "while": "go on?"}.get(name)
        choice = self.box(frame, _label(decision), **_DATA) if decision else ""
        for number, graph in enumerate(graphs):
            is_test = name == "while" and graph is node.params["test"]
            title = f"branch {number}" if name == "cond" else "test" if is_test else "body"
            part = self.cluster(title, _BODY) if len(graphs) > 1 else frame
            self.draw_body(part, node, graph)
            for var, box in zip(graph.outputs, [choice] if is_test else exits, strict=False):
                if var in self.literals:
                    self.boxes[var] = self.box(part, _label(self.literals[var]), **_DATA)
                self.link(var, box)
            if not is_test:
                for box, var in zip(exits, _carries(node, graph), strict=False):
                    self.root.edge(box, self.boxes[var], style="dashed", constraint="false")
            if part is not frame:
                frame.subgraph(part)
        if name == "cond":
            self.link(node.inputs[0], choice)
        canvas.subgraph(frame)
        self.boxes.update(zip(node.outputs, exits, strict=True))

    def draw_body(self, canvas: Any, node: Node, graph: Graph) -> None:
        """Draw a held graph, whose inputs are the last of the node's operands, or their rows."""
        operands = node.inputs[max(len(node.inputs) - len(graph.inputs), 0) :]
        for var, operand in itertools.zip_longest(graph.inputs, operands):
            start = self.literals.get(operand)
            role = "row" if operand and operand.type != var.type else "in"
            role = "carry" if var in _carries(node, graph) else role
            label = _label((var.name or role) + (f" = {start}" if start else ""), var.type)
            box = self.box(canvas, label, **_DATA)
            self.link(operand, box)
            self.boxes[var] = box
        self.draw_nodes(canvas, graph)
