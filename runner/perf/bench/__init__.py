"""Timing models, ours and the peers'."""
