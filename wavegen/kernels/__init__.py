"""The library's kernels, written in the public language and nothing else. `wavegen.functional` picks their tiles."""
