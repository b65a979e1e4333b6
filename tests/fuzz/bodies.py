"""Statements that hold functions: loops, branches and transforms, nested in one expression."""

import itertools
from dataclasses import dataclass, replace

from .drafts import Writer
from .formulas import ALONG_AN_AXIS, BINARY, SHIFTS, UNARY, Formulas


def nested(writer, x):
    arrays = (x.name, writer.partner(x.shape, x.dtype).name)
    return Scope(writer, x.shape, x.dtype, itertools.count(), arrays, writer.nesting).construct()


def iterated(writer, x):
    """A loop of one formula, whose carry can be updated in place only if it reads nothing else."""
    step = Formulas(SHIFTS * 2 + ALONG_AN_AXIS)(writer, x._replace(name="c"))
    return f"lax.fori_loop(0, {writer.choose(2, 3)}, lambda i, c: ({step}) / 2, {x})"


@dataclass(frozen=True)
class Scope:
    """Each method writes an expression from the arrays, all of one type, and the loop counters."""

    writer: Writer
    shape: tuple
    dtype: str
    numbers: itertools.count
    arrays: tuple
    depth: int
    """How many more constructs may nest."""
    counters: tuple = ()

    def inside(self, *arrays, counter=None):
        counters = self.counters + (counter,) * bool(counter)
        return replace(self, arrays=self.arrays + arrays, counters=counters, depth=self.depth - 1)

    def names(self, letters):
        number = next(self.numbers)
        return [f"{letter}{number}" for letter in letters]

    def recent(self):
        weights = [(i + 1) ** 2 for i in range(len(self.arrays))]
        return self.writer.random.choices(self.arrays, weights)[0]

    def integer(self, count):
        if self.counters and self.writer.chance(0.7):
            counter = self.writer.choose(*self.counters)
            return f"({counter} + {self.writer.choose(0, 1, 2)}) % {count}"
        return self.writer.integers((), 0, count)

    def step(self):
        """An array that stays small, and does not magnify errors much, however often it is made."""
        writer, x, y = self.writer, self.recent(), self.recent()
        last = self.shape[-1] if self.shape else 0
        kinds = ["same", "unary", "binary", "binary", "sum"] + ["nested"] * self.depth
        kinds += ["update", "update", "update", "move", "move"] * bool(last)
        kind = writer.choose(*kinds, *["product"] * (0 < last <= 33))
        if kind == "same":
            return x
        if kind == "nested":
            return self.construct()
        if kind == "update":
            sizes = self.shape[: writer.random.randint(1, len(self.shape))]
            here, there = (", ".join(map(self.integer, sizes)) for _ in range(2))
            return (
                f"{x}.at[{here}].{writer.choose('set', 'set', 'add', 'max')}(tnp.sin({y}[{there}]))"
            )
        if kind == "product":
            return (
                f"tnp.tanh({x} @ {writer.new_input((last, last), self.dtype)} / {last} + {y} / 2)"
            )
        if kind == "move":
            axis = writer.random.randrange(len(self.shape))
            moves = [f"tnp.flip({x}, {axis})", f"tnp.roll({x}, 1, {axis})"]
            moves += [f"{x}.T"] * (self.shape == self.shape[::-1])
            return f"({writer.choose(*moves)} - {y} / 2)"
        if kind == "sum":
            return f"({x} / 2 + tnp.sin({y}.mean()))"
        formula = writer.choose(*(UNARY if kind == "unary" else BINARY))
        return f"(tnp.tanh({formula.format(x=x, y=y)}) / 2)"

    def function(self):
        (x,) = self.names("a")
        return f"lambda {x}: {self.inside(x).step()}"

    def construct(self):
        kinds = [self.scan, self.scan, self.fori_loop, self.while_loop, self.cond, self.switch]
        kinds += [self.transform] * 2
        kinds += [self.over_rows] * 2 * (bool(self.shape) and self.shape[0] <= 17)
        return self.writer.choose(*kinds)()

    def pair(self):
        return f"({self.recent()}, {self.recent()})"

    def next_pair(self, carry, *rows, counter):
        """The next value of a carry of two arrays, which may swap or repeat them."""
        a, b = f"{carry}[0]", f"{carry}[1]"
        new, other = (self.inside(*rows, *own, counter=counter).step() for own in ((b, a), (a, b)))
        forms = [(new, other), (new, other), (new, b), (b, new), (new, a), (new, new), (b, a)]
        return "({}, {})".format(*self.writer.choose(*forms))

    def one_of(self, pair):
        return self.writer.choose(f"{pair}[0]", f"{pair}[1]", f"tnp.subtract(*{pair})")

    def scan(self):
        carry, result, row = self.names("cir")
        length = self.writer.choose(1, 2, 3, 5)
        rows = self.writer.new_input((length, *self.shape), self.dtype)
        following = self.next_pair(carry, f"{row}[1]", counter=f"{row}[0]")
        inner = self.inside(f"{row}[1]", f"{carry}[0]", counter=f"{row}[0]")
        body = f"lambda {carry}, {row}: ({following}, {replace(inner, depth=0).step()})"
        options = f"(tnp.arange({length}), {rows}), reverse={self.writer.chance(0.3)}"
        loop = f"lax.scan({body}, {self.pair()}, {options})"
        both = f"(lambda {result}: {result}[0][1] + {result}[1][-1])({loop})"
        return self.writer.choose(self.one_of(f"{loop}[0]"), f"{loop}[1].mean(0)", both)

    def over_rows(self):
        carry, row = self.names("cr")
        rows = replace(self, shape=self.shape[1:], arrays=())
        form = self.writer.choose("map", "vmap", "scan")
        if form == "map":
            return f"lax.map(lambda {row}: {rows.inside(row).step()}, {self.recent()})"
        if form == "vmap":
            return f"vmap(lambda {carry}, {row}: {rows.inside(carry, row).step()}){self.pair()}"
        body = f"lambda {carry}, {row}: ({replace(rows.inside(row, carry), depth=0).step()},) * 2"
        return f"lax.scan({body}, {self.recent()}[0], {self.recent()})[1]"

    def fori_loop(self):
        carry, i = self.names("ci")
        upper = self.writer.choose(0, 3, 4, None)
        upper = f"tnp.astype({self.integer(5)}, int)" if upper is None else upper
        body = f"lambda {i}, {carry}: {self.next_pair(carry, counter=i)}"
        return self.one_of(f"lax.fori_loop(0, {upper}, {body}, {self.pair()})")

    def while_loop(self):
        (state,) = self.names("s")
        test = f"lambda {state}: {state}[0] < {self.integer(5)}"
        pair = self.next_pair(f"{state}[1]", counter=f"{state}[0]")
        body = f"lambda {state}: ({state}[0] + 1, {pair})"
        return self.one_of(f"lax.while_loop({test}, {body}, (0, {self.pair()}))[1]")

    def cond(self):
        branches = f"{self.function()}, {self.function()}"
        return f"lax.cond({self.integer(2)} == 0, {branches}, {self.recent()})"

    def switch(self):
        branches = ", ".join(self.function() for _ in range(3))
        return f"lax.switch({self.integer(4)}, [{branches}], {self.recent()})"

    def transform(self):
        function, x = self.function(), self.recent()
        return self.writer.choose(
            f"jit({function})({x})",
            f"checkpoint({function})({x})",
            f"tnp.tanh(tracer.vjp({function}, {x})[1]({self.recent()})[0])",
            f"tnp.tanh(tracer.jvp({function}, [{x}], [{self.recent()}])[1])",
        )
