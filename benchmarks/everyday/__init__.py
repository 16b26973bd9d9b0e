"""Kernels of many kinds, and library calls at awkward sizes: none should fall far below the hardware's speed."""

from . import products, rows, sequences

CASES = [*rows.CASES, *products.CASES, *sequences.CASES]
