"""Declares the flags, parses their values, and checks how they combine."""
