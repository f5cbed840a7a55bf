"""Provides the pytest plugin. It loads only with `-p runner.testing`, because other plugins define --device too."""

pytest_plugins = ["runner.testing.settings", "runner.testing.cases", "runner.testing.summary"]
