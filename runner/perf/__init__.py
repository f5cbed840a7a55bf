"""Benchmarks and profiles a compiled model, and reports the results."""
