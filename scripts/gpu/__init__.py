"""Implements scripts/test-gpu."""
