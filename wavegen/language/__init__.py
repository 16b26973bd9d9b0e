"""Dims, kernels and tracing."""
