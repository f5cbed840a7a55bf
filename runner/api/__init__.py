"""Holds the public functions, the `torch.compile` backend and the wrapper for diffusers pipelines."""
