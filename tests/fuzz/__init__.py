"""The differential fuzzer: random programs, each run in several ways that must agree."""
