"""Launching: a binary on a device, given addresses and scalars. It knows nothing of a call's arguments."""
