"""Timings through the interfaces that users call. `python -m benchmarks --help` lists them."""
