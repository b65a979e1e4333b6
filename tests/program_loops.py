"""The loops and branches of random programs, as nested expressions over arrays of one shape."""

import itertools


class Bodies:
    """Each method writes an expression from the `arrays` and loop `counters` that are in scope."""

    def __init__(self, writer, shape, unary, binary):
        self.writer, self.random = writer, writer.random
        self.shape, self.unary, self.binary = shape, unary, binary
        self.numbers = itertools.count()

    def names(self, letters):
        number = next(self.numbers)
        return [f"{letter}{number}" for letter in letters]

    def recent(self, arrays):
        return self.random.choices(arrays, [(i + 1) ** 2 for i in range(len(arrays))])[0]

    def integer(self, counters, count):
        if counters and self.random.random() < 0.7:
            return f"({self.random.choice(counters)} + {self.random.randrange(3)}) % {count}"
        return self.writer.integers((), 0, count)

    def step(self, arrays, counters, depth):
        """An array that stays small, and does not magnify errors much, however often it is made."""
        a, b = self.recent(arrays), self.recent(arrays)
        kinds = ["same", "unary", "binary", "binary", "sum"]
        kinds += ["update"] * 3 * bool(self.shape) + ["product"] * (0 < self.last_size <= 33)
        kind = self.random.choice(kinds + ["nested"] * depth)
        if kind == "same":
            return a
        if kind == "nested":
            return self.control_flow(arrays, counters, depth - 1)
        if kind == "update":
            axes = range(self.random.randint(1, len(self.shape)))
            here, there = (
                ", ".join(self.integer(counters, self.shape[axis]) for axis in axes) for _ in "ab"
            )
            method = self.random.choice(("set", "set", "add", "max"))
            return f"{a}.at[{here}].{method}(tnp.sin({b}[{there}]))"
        if kind == "product":
            matrix = self.writer.new_input((self.last_size,) * 2)
            return f"tnp.tanh({a} @ {matrix} / {self.last_size} + {b} / 2)"
        if kind == "sum":
            return f"{a} / 2 + tnp.sin({b}.mean())"
        return f"tnp.tanh({self.random.choice(getattr(self, kind)).format(a, b)}) / 2"

    @property
    def last_size(self):
        return self.shape[-1] if self.shape else 0

    def control_flow(self, arrays, counters, depth):
        kinds = [self.scan, self.scan, self.fori_loop, self.while_loop, self.cond, self.switch]
        if self.shape and self.shape[0] <= 17:
            kinds.append(self.over_rows)
        return self.random.choice(kinds)(arrays, counters, depth)

    def pair(self, arrays):
        return f"({self.recent(arrays)}, {self.recent(arrays)})"

    def next_pair(self, carry, arrays, counters, depth):
        """The next value of a carry of two arrays, which may swap or repeat them."""
        a, b = f"{carry}[0]", f"{carry}[1]"
        new, other = (self.step([*arrays, *own], counters, depth) for own in ((b, a), (a, b)))
        forms = [(new, other), (new, other), (new, b), (b, new), (new, a), (new, new), (b, a)]
        return "({}, {})".format(*self.random.choice(forms))

    def one_of_pair(self, pair):
        return self.random.choice((f"{pair}[0]", f"{pair}[1]", f"tnp.subtract(*{pair})"))

    def scan(self, arrays, counters, depth):
        carry, i, x = self.names("cir")
        length = self.random.choice((1, 2, 3, 5))
        rows = self.writer.new_input((length, *self.shape))
        inner = [*arrays, f"{x}[1]"], [*counters, f"{x}[0]"], depth
        output = self.step([*inner[0], f"{carry}[0]"], inner[1], 0)
        body = f"lambda {carry}, {x}: ({self.next_pair(carry, *inner)}, {output})"
        options = f"(tnp.arange({length}), {rows}), reverse={self.random.random() < 0.3}"
        loop = f"lax.scan({body}, {self.pair(arrays)}, {options})"
        both = f"(lambda {i}: {i}[0][1] + {i}[1][-1])({loop})"
        return self.random.choice((self.one_of_pair(f"{loop}[0]"), f"{loop}[1].mean(0)", both))

    def over_rows(self, arrays, counters, depth):
        carry, x = self.names("cr")
        rows = Bodies(self.writer, self.shape[1:], self.unary, self.binary)
        rows.numbers = self.numbers
        if self.random.random() < 0.3:
            return f"lax.map(lambda {x}: {rows.step([x], counters, depth)}, {self.recent(arrays)})"
        body = f"lambda {carry}, {x}: ({rows.step([x, carry], counters, 0)},) * 2"
        return f"lax.scan({body}, {self.recent(arrays)}[0], {self.recent(arrays)})[1]"

    def fori_loop(self, arrays, counters, depth):
        carry, i = self.names("ci")
        upper = self.random.choice((0, 3, 4, self.integer(counters, 5)))
        body = f"lambda {i}, {carry}: {self.next_pair(carry, arrays, [*counters, i], depth)}"
        return self.one_of_pair(f"lax.fori_loop(0, {upper}, {body}, {self.pair(arrays)})")

    def while_loop(self, arrays, counters, depth):
        (state,) = self.names("s")
        test = f"lambda {state}: {state}[0] < {self.integer(counters, 5)}"
        pair = self.next_pair(f"{state}[1]", arrays, [*counters, f"{state}[0]"], depth)
        body = f"lambda {state}: ({state}[0] + 1, {pair})"
        return self.one_of_pair(f"lax.while_loop({test}, {body}, (0, {self.pair(arrays)}))[1]")

    def branches(self, count, arrays, counters, depth):
        (x,) = self.names("b")
        steps = [self.step([*arrays, x], counters, depth) for _ in range(count)]
        return ", ".join(f"lambda {x}: {step}" for step in steps)

    def cond(self, arrays, counters, depth):
        branches = self.branches(2, arrays, counters, depth)
        return f"lax.cond({self.integer(counters, 2)} == 0, {branches}, {self.recent(arrays)})"

    def switch(self, arrays, counters, depth):
        branches = self.branches(3, arrays, counters, depth)
        return f"lax.switch({self.integer(counters, 5)} - 1, [{branches}], {self.recent(arrays)})"
