"""The kernels that summarise a `BlockMask`, and the tables that they make."""
