"""Kernels in the public language. Each file runs by itself, and checks its kernel against torch."""
