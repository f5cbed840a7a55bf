"""Puts compiled models inside the objects that users already hold."""
