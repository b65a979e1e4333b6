"""Lowering from the graph IR to the loop IR. Start at `lower.py`."""
