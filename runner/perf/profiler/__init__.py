"""Profiling windows of steps in a program of the user's own."""
