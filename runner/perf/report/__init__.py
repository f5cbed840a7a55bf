"""Presents results as text for a terminal, as a CSV table and as an HTML page."""
