"""The `tankrun` command: a file for each subcommand."""
