"""The `wavegen` command. Its options are public, and nothing in this package is."""
