"""Automatic differentiation: forward mode, and reverse mode derived from it by transposition."""
