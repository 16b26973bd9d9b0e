"""The passes for CPUs, which turn tiles into loop nests."""
