"""Loads an artifact and calls it. Nothing here imports torch or the compiler."""
