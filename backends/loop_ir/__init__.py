"""The loop IR: buffers, affine expressions, loop nests and the steps of a program."""
