"""Graph to graph: from what PyTorch exported to what is lowered."""
