"""Loads the suite's plugins. docs/testing.md describes their options, markers and fixtures."""

pytest_plugins = ["plugins.fixtures", "plugins.variant_coverage"]
