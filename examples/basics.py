"""First steps: compile some formulas, carry state between calls, and draw a graph."""

import numpy as np

import tracer
import tracer.numpy as tnp

BATCH = 2


@tracer.jit
def product(W, x):
    return W @ x, W @ x + 1


@tracer.jit
def roots(a, b, c):
    root = np.sqrt(b**2 - 4 * a * c)  # Plain NumPy is traced too.
    return (-b + root) / (2 * a), (-b - root) / (2 * a)


@tracer.jit
def column_sums(rows):
    return tnp.asarray(rows).sum(axis=0)  # A list arrives as a list, of traced numbers.


@tracer.jit
def accumulate(total, amount):
    """Where Theano updates a shared variable, a function takes the state and gives the next."""
    return total + amount


@tracer.jit
def batch_mean(data, index):
    """Theano's `givens`. The index is traced, so every batch runs the same compiled code."""
    return tracer.lax.dynamic_slice_in_dim(data, index * BATCH, BATCH).mean()


products = [y.tolist() for y in product(np.array([[3, 4], [5, 6]]), np.array([1, 2]))]
print(f"W @ x = {products[0]}, and W @ x + 1 = {products[1]}")

pairs = []
for a, b, c in [(1.0, 2.0, 1.0), (1.0, -7.0, 12.0), (1.0, 0.0, 1.0)]:
    pairs.append("({:g}, {:g})".format(*map(float, roots(a, b, c))))
    print(f"The roots of {a:g}x² {b:+g}x {c:+g} are {pairs[-1]}")

sums = column_sums([[1, 2, 3], [1, 2, 3]]).tolist()
print(f"The column sums are {sums}")

total = 0
for amount in [1, 10, 100]:
    total = accumulate(total, amount)
    print(f"After adding {amount}, the state is {total}")

data = tnp.arange(6.0)
print(f"The batches' means are {[float(batch_mean(data, index)) for index in range(3)]}")

picture = roots.lower(1.0, 2.0, 1.0).picture()
try:
    picture.save("basics.svg")
    print("Saved basics.svg")
except RuntimeError as error:  # Graphviz is not installed.
    picture.save("basics.dot")
    print(f"{error}\nSaved basics.dot")

print(f"Results: {products[0]}, {products[1]}; {', '.join(pairs)}; {sums}")
