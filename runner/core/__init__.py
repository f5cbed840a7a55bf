"""Holds the options, targets, recipes, signatures and tensor files that all stages share, without importing torch."""
