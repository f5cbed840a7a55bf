"""Formats the results that only the command line prints."""
