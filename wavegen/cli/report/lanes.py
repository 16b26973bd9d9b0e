"""Which wave, lane and register holds each element, for every layout that a kernel uses."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from wavegen.ir import Graph, Location
from wavegen.layout.buffer import BUFFERS
from wavegen.layout.layout import LAYOUT, Layout, PlacedTile
from wavegen.layout.mma_plan import PLAN
from wavegen.simplify.access import ACCESS


def layouts_used(scheduled: Graph) -> dict[Layout, dict[str, Location | None]]:
    """Each layout with its uses, those of matrix instructions first."""
    uses: dict[Layout, dict[str, Location | None]] = {}
    for layout, use, location in itertools.chain(_of_products(scheduled), _of_values(scheduled)):
        if layout.dims and math.prod(map(layout.extent, layout.dims)) > 1:
            uses.setdefault(layout, {}).setdefault(use, location)
    return dict(sorted(uses.items(), key=lambda item: len(item[0].dims) == 1))


def _of_products(graph: Graph) -> Iterator[tuple[Layout, str, Location | None]]:
    for node in graph.walk():
        if plan := node.get(PLAN):
            yield plan.result, f"{plan.atom} result", node.location
            for side, layout, buffer in zip(("left", "right"), (plan.left, plan.right), node[BUFFERS]):
                if layout and not (buffer and plan.atom.reads_shared):  # else it never comes to registers
                    yield layout, f"{plan.atom} {side} operand", node.location
        elif node.op == "fma" and len(node.result.dims) > 1 and isinstance(node.result.type, PlacedTile):
            yield node.result.type.layout, node.op, node.location


def _of_values(graph: Graph) -> Iterator[tuple[Layout, str, Location | None]]:
    for node in graph.walk():
        if node.op == "copy":
            yield node[LAYOUT], f"copy {node[ACCESS].tensor}", node.location
        elif not node.blocks and node.op not in ("constant", "pin") and not node.op.startswith("mma"):
            use = f"read {node[ACCESS].tensor}" if node.op == "read" else node.op
            yield from ((v.type.layout, use, node.location) for v in node.results if isinstance(v.type, PlacedTile))


def picture(layout: Layout) -> dict[str, Any]:
    """An element's wave, lane and place in the thread's box are the sums of its row's and its column's.

    `registers` numbers the places of the box in the order in which the expanded graph's fragments hold them.
    """
    across = layout.fragment[-1][0] if layout.fragment else layout.dims[-1]
    down = [dim for dim in layout.dims if dim != across]
    held = [coordinate for fragment in layout.fragments for coordinate in fragment]
    return {
        "down": ", ".join(down),
        "across": across,
        "rows": _axis(layout, down),
        "columns": _axis(layout, [across]),
        "registers": sorted(range(len(held)), key=held.__getitem__),
        "fragment": len(layout.fragments[0]),
        "lanes": layout.owners("lane"),
        "waves": layout.owners("wave"),
    }


def _axis(layout: Layout, dims: Sequence[str]) -> list[tuple[str, int, int, int]]:
    """For each position: its label, and its shares of the wave, the lane and the place."""
    axis = []
    for positions in itertools.product(*(range(layout.extent(dim)) for dim in dims)):
        shares = {"wave": 0, "lane": 0, "register": 0}
        for dim, position in zip(dims, positions):
            step = math.prod(layout.box[layout.dims.index(dim) + 1 :])
            for digit in reversed(layout[dim]):
                position, value = divmod(position, digit.size)
                shares[digit.owner] += value * (digit.stride or step)
                step *= 1 if digit.stride else digit.size
        axis.append((",".join(map(str, positions)), shares["wave"], shares["lane"], shares["register"]))
    return axis
