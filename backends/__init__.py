"""The compiler. This folder holds what all targets share; each target has a folder of its own."""
