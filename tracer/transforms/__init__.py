"""Functions from graphs to graphs, and the public transforms that trace and apply them."""
