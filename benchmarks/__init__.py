"""Measurements of speed, size and time, each beside its peer. `python -m benchmarks --help` lists them."""
