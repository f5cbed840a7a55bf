"""Searches for the fastest precision of each layer that keeps a model within an error limit. Start at `search`."""
