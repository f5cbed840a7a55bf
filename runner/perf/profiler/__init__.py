"""Implements `runner.Profiler`, which profiles a window of steps in the user's own program."""
