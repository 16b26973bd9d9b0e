"""Random kernels, each compared with an eager evaluation of its traced graph."""
