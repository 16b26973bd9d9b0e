"""Attention to each row's most important keys."""
