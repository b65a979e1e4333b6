"""Lowering from the graph IR to the loop IR."""
