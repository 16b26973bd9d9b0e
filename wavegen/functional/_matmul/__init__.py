"""Dense and 2:4 sparse products."""
