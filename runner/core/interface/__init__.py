"""Describes a model's inputs and outputs: their dtypes, arrays, nesting and files. Nothing here imports torch."""
