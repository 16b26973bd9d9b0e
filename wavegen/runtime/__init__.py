"""All that happens between a call and the device. docs/architecture.md has the order of its folders."""
