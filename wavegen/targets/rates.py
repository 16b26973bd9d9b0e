"""How fast a target is, for choosing tiles. Only the ratios between these numbers matter."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """What one multiprocessor or core does in a cycle."""

    matrix: float  # multiply-adds of 16-bit operands, by the best matrix instruction
    vector: float  # ops on f32
    special: float  # exponentials, reciprocals and the like
    shared: float  # bytes of shared memory, or of a core's first cache
    cache: float  # bytes from the L2 cache
    memory: float  # its share of the bytes from the device's memory
    latency: float  # cycles until a load arrives, from there or from the L2 cache
    cache_bytes: int = 0  # of the device's whole L2 cache, where its effects were measured


# From the data sheets, but for the L2 cache. On an H200, GEMM tiles of 128 x 192, 128 x 128, 64 x 128 and 64 x 64 reach
# 0.95, 0.85, 0.6 and 0.4 of the speed of 128 x 256. With 52 bytes a cycle, the model gives about those.
HOPPER = Rates(matrix=2048, vector=128, special=16, shared=128, cache=52, memory=18, latency=500, cache_bytes=50 << 20)
AMPERE = Rates(matrix=1024, vector=64, special=16, shared=128, cache=40, memory=12, latency=700)
CDNA3 = Rates(matrix=1024, vector=64, special=16, shared=128, cache=32, memory=8, latency=700)
# Packing an element of f32 takes a core as long as 16 multiply-adds. Its prefetches hide the latency.
CORE = Rates(matrix=32, vector=32, special=2, shared=128, cache=8, memory=4, latency=0)
