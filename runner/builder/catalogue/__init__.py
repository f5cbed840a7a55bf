"""Finds a catalogue's models by name, and builds them for publishing."""
