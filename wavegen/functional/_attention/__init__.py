"""Attention: dense, on packed sequences, and for decoding."""
