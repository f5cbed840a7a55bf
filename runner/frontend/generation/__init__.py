"""Captures a transformers model for generation, as the functions that `runtime.generation.decoder` calls."""
