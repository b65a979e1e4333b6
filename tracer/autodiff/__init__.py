"""Automatic differentiation. Reverse mode is JVP, then partial evaluation, then transposition."""
