"""Saving and export: kernels in modules that IREE runs with no Python."""
