"""Facts about float values that follow from how they are computed. They hold for graphs of any level on tiles."""
