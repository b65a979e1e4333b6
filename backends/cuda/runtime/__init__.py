"""Running compiled programs through PyCUDA, and the arrays that stay on a GPU between them."""
