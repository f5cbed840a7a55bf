"""Looks a model up in the tank, or builds, verifies and stores it. `pipeline.py` has the steps in order."""
