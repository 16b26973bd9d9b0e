"""wavegen beside its peers: `python -m benchmarks [group ...] [--json FILE]`."""
