"""Tile algebra: validity made explicit, loop ranges, redundant masks, and cheaper forms of what users write."""
