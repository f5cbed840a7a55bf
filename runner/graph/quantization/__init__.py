"""Decides which layers of an int8 or float8 build are quantized, and with which scales and zero points."""
