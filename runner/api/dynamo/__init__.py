"""Implements the backend for `torch.compile(model, backend="tankrun")`."""
