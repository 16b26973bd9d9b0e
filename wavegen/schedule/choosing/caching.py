"""Splits a loop for the sake of the L2 cache.

A loop over a vocabulary, with a loop over the depth inside, reads its workgroup's rows again in each step. The rows of
all running workgroups may not fit in the cache. With the loop in parts that run side by side, fewer rows are in use.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from wavegen.ir.attributes import DIM
from wavegen.ir.source import Choice, Schedule, Signature, Traced
from wavegen.splitting import Split, find_split
from wavegen.targets import Target

_SHARE = 0.25  # of the cache. Each of its halves holds a copy, and the other operand streams through
_PAIRED_ROWS = 128  # of a tile. A smaller workgroup has no cluster by default either
_FEWEST_STEPS = 8  # of a part
_MOST_PARTS = 16  # the other operand is read once for each round of workgroups, so with more, that would cost as much


def fitted_to_cache(
    traced: Traced,
    signature: Signature,
    schedule: Schedule,
    target: Target,
    sizes: Mapping[str, int],
    parts: int | None,
) -> tuple[Choice, int | None]:
    """The signature's choice and its parts in a workspace, with more of those if needed.

    No length of the grid counts, so with fixed tiles a row's bits do not depend on how many rows there are.
    """
    choice, options = signature.choice, dict(signature.choice.options)
    is_free = not schedule.splits and schedule.workspace is not False and target.rates.cache_bytes
    if not (is_free and isinstance(split := find_split(traced, signature), Split)) or split.held:
        return choice, parts
    tiles = {**sizes, **schedule.tiles, **dict(choice.tiles)}
    repeated = sum(
        read.result.dtype.bytes
        * math.prod((sizes if dim == loop[DIM] else tiles)[dim] for dim in map(traced.leader, read.result.dims))
        for loop, read in split.repeated_reads
    )
    needed = math.ceil(repeated * target.multiprocessors / (_SHARE * target.rates.cache_bytes))
    count = min(1 << max(needed - 1, 0).bit_length(), _MOST_PARTS)
    carried = (tile for merge in split.merges for tile in merge)
    state = sum(4 * math.prod(tiles[traced.leader(dim)] for dim in tile.dims) for tile in carried)
    steps = sizes[traced.leader(split.dim)] // tiles[traced.leader(split.dim)]
    is_short = steps < count * _FEWEST_STEPS or state * count > repeated  # the workspace would outgrow the operand
    if count > max(parts or options.get("splits", 1), 2) and not is_short:
        options, parts = options | {"splits": _MOST_PARTS, "workspace": True}, count
    # Neighbours in one part still share the other operand, unless too many would be left without a neighbour.
    rows = [-(-sizes[dim] // tiles[dim]) for dim in traced.grid if tiles[dim] >= _PAIRED_ROWS]
    if (
        parts
        and repeated
        and schedule.cluster is None
        and len(rows) == 1
        and (rows[0] % 2 == 0 or rows[0] > _MOST_PARTS)
    ):
        options["cluster"] = 2
    return replace(choice, options=tuple(options.items())), parts
