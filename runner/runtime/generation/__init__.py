"""Generates tokens with a compiled model. It needs neither torch nor transformers."""
