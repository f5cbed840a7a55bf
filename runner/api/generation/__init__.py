"""Gives a model that was compiled for generation the `generate` of transformers, and reports on its use."""
