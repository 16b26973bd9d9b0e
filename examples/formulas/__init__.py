"""Formulas under `@wg.function`. The compiler derives their kernels and their gradients."""
