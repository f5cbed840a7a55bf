"""Captures each kind of model (a "source") as a graph. Resolving a source imports no torch, but loading it does."""
