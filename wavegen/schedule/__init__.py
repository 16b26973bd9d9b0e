"""Transformations of whole tiles: staging, pipelining, roles and tile order. Each works from structure alone."""
