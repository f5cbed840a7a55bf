"""The pytest plugin. It is enabled with `-p runner.testing` and never by itself, since others own --device too."""

pytest_plugins = ["runner.testing.settings", "runner.testing.cases", "runner.testing.summary"]
