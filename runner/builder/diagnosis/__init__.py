"""Finds the op that a build fails on, and writes a reproducer for it."""
