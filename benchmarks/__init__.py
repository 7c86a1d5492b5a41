"""Benchmarks of opreg beside its peers. Run `python -m benchmarks --help`."""
