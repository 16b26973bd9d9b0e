"""Calling: from a call's arguments to a compiled variant and its launch, with the caches on the way."""
