"""Layouts of tiles in registers and in shared memory, the plan for each MMA, and inference outward from those."""
