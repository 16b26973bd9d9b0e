"""Random functions, whose results and gradients are compared with an eager evaluation. See docs/testing.md."""
