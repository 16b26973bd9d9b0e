"""Calling compiled kernels: argument checks, the cache, devices and launchers."""
