"""Proving a compiled model against the original."""
