"""Verifies a compiled model's outputs against the original's."""
