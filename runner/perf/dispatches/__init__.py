"""Finds where a compiled model's time goes. A dispatch is IREE's word for one launch of a kernel."""
