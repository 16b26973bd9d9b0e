"""The oldest version of PTX that serves a kernel. A driver refuses any that is newer than itself."""

from __future__ import annotations

import re
from collections.abc import Iterable

_OF_TARGETS = {"sm_80": 70, "sm_90a": 80}
# Inline PTX that is newer than a target which uses it. LLVM keeps its own instructions within the version.
_OF_INSTRUCTIONS = {
    r"\bmma\.sp\.": 71,
    r"\bred\.\S*\.v\d": 81,
    r"\bwgmma\.mma_async\.sp\.": 82,
    r"\bfence\.proxy\.tensormap": 83,
}
NEWEST_PTX = max(_OF_INSTRUCTIONS.values())


def ptx_version(target: str, inline: Iterable[str]) -> int:
    """As LLVM spells it: 81 for 8.1."""
    text = "\n".join(inline)
    return max(
        [_OF_TARGETS[target], *(first for pattern, first in _OF_INSTRUCTIONS.items() if re.search(pattern, text))]
    )
