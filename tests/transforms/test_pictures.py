import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from tracer import jit, lax

X = np.ones(3)


def texts(picture):
    root = ElementTree.fromstring(picture._repr_svg_())
    return [element.text for element in root.iter("{http://www.w3.org/2000/svg}text")]


def flow(rate, xs):
    total, _ = lax.scan(lambda c, x: (lax.cond(x > 0, np.sin, np.cos, c), None), rate, xs)
    return {"grown": lax.while_loop(lambda x: x < 10, np.exp, total)}


def test_names_shapes_loops_and_branches(dot_program):
    expected = {"rate", "xs", "f64[3]", "result['grown']", "scan length=3", "carry", "row"}
    expected |= {"branch 0", "branch 1", "sin", "cos", "while", "less(·, 10)"}
    lowered = jit(flow).lower(1.0, X)
    assert expected <= set(texts(lowered.picture()))
    assert expected <= set(texts(lowered.picture(fused=True)))


def test_fused_operations_share_a_box():
    lowered = jit(lambda x: np.exp(x - x.max()).sum()).lower(np.ones(1000))
    assert "kernel" not in lowered.picture().source
    first, second = lowered.picture(fused=True).source.split("subgraph")[1:]
    assert "kernel 1" in first and "reduce_max" in first and "exp" not in first
    assert all(name in second for name in ("kernel 2", "sub", "exp", "reduce_sum"))


HOSTILE = ['a"]; b [label="', "back\\", "\\N\\l", "<b>x</b>", "&amp;", "two\nlines", "{a|b}", "é\0"]


@pytest.mark.parametrize("name", HOSTILE)
def test_names_stay_text(name, dot_program):
    found = texts(jit(lambda p, **named: p).lower({name: X}, **{name: 1.0}).picture())
    assert {f"p[{name!r}]", f"result[{name!r}]"} <= set(found)
    assert name.replace("\n", "\\n").replace("\0", "\\x00") in found
    assert len(found) == 6


def test_saving(tmp_path, dot_program):
    picture = jit(lambda p: p).lower({"long" * 10_000: X}).picture()
    picture.save(tmp_path / "graph.png")
    assert (tmp_path / "graph.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match=r"\.svg"):
        picture.save(tmp_path / "graph")


def test_without_graphviz(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    lowered = jit(np.sin).lower(X)
    with pytest.raises(RuntimeError, match="apt install graphviz"):
        lowered.picture().save(tmp_path / "graph.svg")
    lowered.picture().save(tmp_path / "graph.dot")
    assert [file.read_text()[:7] for file in tmp_path.iterdir()] == ["digraph"]
    monkeypatch.setitem(sys.modules, "graphviz", None)
    with pytest.raises(ImportError, match="pip install graphviz"):
        lowered.picture()


def test_long_arrows_are_cut():
    def deep(x):
        y = x
        for _ in range(30):
            y = np.sin(y)
        return x + y

    source = jit(deep).lower(X).picture().source
    assert source.count('"#1"') == 2 and "#2" not in source


def test_a_huge_graph_is_refused_even_if_it_is_folded_up_in_calls():
    function = jit(np.sin)
    for _ in range(10):
        function = jit(lambda x, inner=function: inner(inner(x)))
    with pytest.raises(ValueError, match="1,000"):
        function.lower(1.0).picture(fused=True)
