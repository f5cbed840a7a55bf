"""What goes into and out of a model: dtypes, arrays, nesting and files. Nothing here imports torch."""
