"""The tiles of attention's kernels, as measured. They shrink by themselves where a device has less room."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

import wavegen as wg
from wavegen.functional._common import machine_for
from wavegen.kernels.attention import B, G, M, N, R, attention
from wavegen.kernels.attention_backward import Inner, Outer, find_peaks, key_gradients, query_gradients, row_deltas
from wavegen.runtime.torch_link.eager import has_elements
from wavegen.targets import Target

_Kernel = Callable[..., None]
_WORTH_SPLITTING = 1024  # keys
_LONG = 8192  # from here on, what a tile wastes at its edge no longer counts
_WIDE = 256  # the gradients of wider heads leave no register for a loop over tiles

peaks_kernel = wg.kernel(find_peaks, grid={B: 1, G: 1}, loop={R: 1, M: 2048})


class Problem(NamedTuple):
    target: Target
    head_dim: int
    queries: int
    keys: int
    limited: bool  # causal or windowed
    heavy: bool  # a mask, a bias or a cap takes registers and shared memory
    drops: bool = False  # so do dropout's words


def suits_tma(x: torch.Tensor) -> bool:
    if not has_elements(x):  # a tensor map needs an address, which a traced tensor lacks
        return False
    *strides, last = x.stride()
    return last == 1 and x.numel() > 0 and x.data_ptr() % 16 == 0 and all(step and step % 8 == 0 for step in strides)


@cache
def _by_queries(body: _Kernel, rows: int | None, keys: int | None, cluster: int | None = None) -> _Kernel:
    """A group's heads run side by side, so that what they share is read from memory once."""
    return wg.kernel(body, grid={B: 1, G: 1, M: rows, R: 1}, loop={N: keys}).configure(cluster=cluster)


@cache
def _by_keys(keys: int, rows: int, stages: int | None = None) -> _Kernel:
    kernel = wg.kernel(key_gradients, grid={B: 1, G: 1, N: keys}, loop={Outer: 1, M: rows, Inner: 1})
    return kernel.configure(stages=stages)


@cache
def _not_persistent(kernel: Any) -> _Kernel:
    return kernel.configure(persistent=False)


@cache
def deltas_kernel(serial: bool) -> _Kernel:
    """The smallest tile for the MMA that the other kernels use, since all but its diagonal is wasted."""
    return wg.kernel(row_deltas, grid={B: 1, G: 1, R: 1, M: 16 if serial else 64}).configure(producer=False)


def _height(target: Target, length: int) -> int:
    return (16 if length <= 16 else 128) if target.serial else 64 if length <= 64 else 128


def forward_tiles(problem: Problem) -> tuple[int, int]:
    """A workgroup's queries, and a step's keys."""
    target, head_dim, queries, keys, limited, heavy, _ = problem
    rows, long = _height(target, queries), keys >= _LONG
    if target.serial:
        return rows, 128
    if problem.drops and target.tma and not heavy and head_dim <= 128:
        return rows, 128 if head_dim <= 64 else 96
    if problem.drops:
        return rows, 64 if target.tma or head_dim > 64 else 32
    if heavy:
        return rows, 128 if head_dim <= 128 and target.tma else 64
    if not target.tma:
        return rows, 128 if 64 < head_dim <= 128 else 64
    if head_dim <= 64:
        return (192, 128) if queries > 2048 else (256, 64) if queries > 128 else (rows, 128)
    if head_dim <= 128:
        return rows, 176 if long and not limited else 128
    return rows, 96 if head_dim <= 192 else 80 if long else 64


def forward_kernel(problem: Problem, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> _Kernel:
    target, head_dim, queries, keys, limited, heavy, _ = problem
    workgroups = q.shape[0] * q.shape[1] * -(-queries // forward_tiles(problem)[0])
    if not target.serial and keys >= max(_WORTH_SPLITTING, 2 * queries) and workgroups < machine_for(q)[1]:
        return _by_queries(attention, None, None)  # the compiler splits the keys
    # Two workgroups that see the same keys can share their loads, if TMA makes those.
    same_keys = target.tma and not heavy and not limited and head_dim > 64 and queries >= _LONG
    paired = same_keys and k.itemsize == 2 and suits_tma(k) and suits_tma(v)
    return _by_queries(attention, *forward_tiles(problem), 2 if paired else None)


def query_tiles(problem: Problem) -> tuple[int, int]:
    rows = _height(problem.target, problem.queries)
    if problem.target.serial:
        return rows, 128
    if problem.heavy or not problem.target.tma:
        return rows, 64
    return rows, 128 if problem.head_dim <= 64 else 64 if problem.head_dim <= 128 else 48


def query_kernel(problem: Problem) -> _Kernel:
    kernel = _by_queries(query_gradients, *query_tiles(problem))
    return _not_persistent(kernel) if problem.head_dim > _WIDE else kernel


def _has_leader(problem: Problem) -> bool:
    """Whether two warpgroups share 64 keys, and each holds half of both gradients."""
    return problem.target.tma and problem.head_dim == _WIDE and not (problem.heavy or problem.drops)


def holds_both_gradients(problem: Problem) -> bool:
    """Whether the accumulators of k's and of v's gradient fit in registers together."""
    return problem.target.serial or problem.head_dim <= 128 or _has_leader(problem)


def key_tiles(problem: Problem, heads_inside: bool = False) -> tuple[int, int]:
    """A workgroup's keys, and a step's queries."""
    keys, crowded = _height(problem.target, problem.keys), problem.heavy and problem.head_dim > 64
    if problem.target.serial:
        return keys, 128
    if not problem.target.tma:
        return keys, 16 if crowded or (problem.drops and problem.head_dim > 64) else 32
    if heads_inside or crowded:
        return keys, 32
    if _has_leader(problem):
        return 64, 64
    if problem.head_dim <= 64:
        return keys, 64 if problem.heavy else 96
    if problem.head_dim <= 128:
        return keys, 80 if problem.queries > 2048 and not (problem.limited or problem.drops) else 64
    return keys, 48


def key_stages(problem: Problem, heads_inside: bool = False) -> int | None:
    """With more than two, a crowded loop would be rotated, and spill."""
    crowded = problem.heavy and problem.head_dim > 64
    return 2 if problem.target.tma and crowded and not heads_inside else None


def key_kernel(problem: Problem, heads_inside: bool) -> _Kernel:
    kernel = _by_keys(*key_tiles(problem, heads_inside), key_stages(problem, heads_inside))
    return _not_persistent(kernel) if problem.head_dim > _WIDE else kernel
