"""Rewrites the graph that PyTorch exported into the graph that is lowered. `pipeline.py` gives the passes' order."""
