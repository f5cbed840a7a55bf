"""Implements the `tankrun` command, with one module for each subcommand."""
