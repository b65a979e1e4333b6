"""Primitives that expand into loops when they are compiled, by an algorithm for each platform."""
