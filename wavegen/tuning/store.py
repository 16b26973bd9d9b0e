"""Winners on disk, as one JSON file each, beside the compiled kernels."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from wavegen.ir.source import Schedule
from wavegen.runtime.calling.cache import cache_folder, entry_key, read_whole, write_whole

_FORMAT = 1


def load(key: Sequence[str]) -> Schedule | None:
    """None if the entry is missing, damaged or of another format."""
    try:
        entry = json.loads(read_whole(_path(key)))
        winner = entry["winner"]
        if (entry["format"], entry["checksum"]) != (_FORMAT, _checksum(key, winner)):
            return None
    except (ValueError, LookupError, TypeError):
        return None
    grid, loop = (tuple((dim, tile) for dim, tile in winner.pop(name)) for name in ("grid", "loop"))
    return Schedule(grid, loop, tuple(winner.pop("bound")), **winner)


def save(key: Sequence[str], title: str, schedule: Schedule) -> None:
    winner = asdict(schedule)
    entry = {"format": _FORMAT, "call": title, "winner": winner, "checksum": _checksum(key, winner)}
    write_whole(_path(key), json.dumps(entry).encode() + b"\n")


def _path(key: Sequence[str]) -> Path:
    return cache_folder() / f"{entry_key(key).hex()}.json"


def _checksum(key: Sequence[str], winner: Any) -> str:
    return entry_key([*key, json.dumps(winner, sort_keys=True)]).hex()
