"""Places boxes in rows, in the manner of Sugiyama. Rows follow the program's order, so each frame is a band of them."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from statistics import fmean

from .boxes import LONGEST_LABEL, Box, Frame

BOX_HEIGHT = 36
_ROW_GAP, _BOX_GAP, _LINE_GAP = 26, 16, 9
_FRAME_HEAD, _FRAME_FOOT, _FRAME_INSET = 22, 8, 8
_CHARACTER = 7  # the width of one, in pixels
_SWEEPS = 24


@dataclass(eq=False)
class Spot:
    """A box, or a place where a line passes through a row."""

    row: int
    y: float
    box: Box | None = None
    labels: tuple[str, ...] = ()
    x: float = 0  # of the middle
    above: list[Spot] = field(default_factory=list)
    below: list[Spot] = field(default_factory=list)

    @property
    def width(self) -> float:
        return max(map(len, self.labels)) * _CHARACTER + 18 if self.box else 0


@dataclass(frozen=True)
class Band:
    frame: Frame
    inset: int
    top: float
    bottom: float


@dataclass(frozen=True)
class Line:
    ends: tuple[int, int]  # places in `Drawing.spots`
    path: str
    backward: bool


class Drawing:
    def __init__(self, whole: Frame) -> None:
        self._rows: list[list[Spot]] = []
        self._passes: dict[tuple[Spot, bool, int], Spot] = {}
        self.bands: list[Band] = []
        self.height = 10.0
        self._stack(whole, 1)
        self.spots = [spot for row in self._rows for spot in row]
        spots = {spot.box: spot for spot in self.spots}
        routes = []
        for box in whole.boxes():
            for source in [*box.sources, *(other for other in box.fed_back if other is not box)]:
                backward = spots[source].row > spots[box].row
                upper, lower = (box, source) if backward else (source, box)
                routes.append((self._route(spots[upper], spots[lower], backward), backward))
        self._order()
        self.width = self._spread(margin=max((band.inset for band in self.bands), default=0) + 16)
        numbers = {spot: number for number, spot in enumerate(self.spots)}
        self.lines = [Line((numbers[way[0]], numbers[way[-1]]), _path(way, back), back) for way, back in routes]

    def _stack(self, frame: Frame, inset: int) -> None:
        for are_boxes, run in itertools.groupby(frame.items, lambda item: isinstance(item, Box)):
            items = list(run)
            for boxes in _layers([item for item in items if isinstance(item, Box)]) if are_boxes else ():
                self._rows.append([Spot(len(self._rows), self.height, box, _labels(box)) for box in boxes])
                self.height += BOX_HEIGHT + _ROW_GAP
            for inner in (item for item in items if isinstance(item, Frame)):
                place, top = len(self.bands), self.height - _FRAME_FOOT
                self.height += _FRAME_HEAD
                self._stack(inner, inset + _FRAME_INSET)
                self.bands.insert(place, Band(inner, inset, top, self.height - 2 * _FRAME_FOOT + 2))
                self.height += _FRAME_FOOT

    def _route(self, start: Spot, end: Spot, backward: bool) -> list[Spot]:
        """The lines from one box share their way for as long as they can."""
        way = [start]
        for row in range(start.row + 1, end.row):
            if (start, backward, row) not in self._passes:
                self._passes[start, backward, row] = Spot(row, self._rows[row][0].y)
                self._rows[row].append(self._passes[start, backward, row])
            way.append(self._passes[start, backward, row])
        way.append(end)
        for upper, lower in itertools.pairwise(way):
            if lower not in upper.below:
                upper.below.append(lower)
                lower.above.append(upper)
        return way

    def _order(self) -> None:
        """Sweeps up and down, sorting each row by its neighbours' places, and keeps what had the fewest crossings."""
        places = {spot: (place + 0.5) / len(row) for row in self._rows for place, spot in enumerate(row)}
        tried = []
        for sweep in range(_SWEEPS):
            for row in self._rows[:: -1 if sweep % 2 else 1]:
                near = {spot: (spot.below if sweep % 2 else spot.above) or [spot] for spot in row}
                keys = {spot: fmean(places[other] for other in others) for spot, others in near.items()}
                row[:] = sorted(row[:: -1 if sweep % 4 > 1 else 1], key=keys.__getitem__)  # ties go both ways
                places |= {spot: (place + 0.5) / len(row) for place, spot in enumerate(row)}
            links = ([(places[a], places[b]) for a in row for b in a.below] for row in self._rows)
            crossings = sum((a - c) * (b - d) < 0 for row in links for (a, b), (c, d) in itertools.combinations(row, 2))
            tried.append((crossings, [row.copy() for row in self._rows]))
        self._rows = min(tried, key=lambda attempt: attempt[0])[1]

    def _spread(self, margin: int) -> float:
        for sweep in range(4 * _SWEEPS):
            for row in self._rows[:: -1 if sweep % 2 else 1]:
                _settle(row)
        trunks: dict[tuple[Spot, bool], list[Spot]] = {}
        for (start, backward, _), spot in self._passes.items():
            trunks.setdefault((start, backward), []).append(spot)
        for trunk in list(trunks.values()) * _SWEEPS:  # the outer ones make room for the inner
            self._straighten(trunk)
        spots = [spot for row in self._rows for spot in row]
        left = min((spot.x - spot.width / 2 for spot in spots), default=0)
        right = max((spot.x + spot.width / 2 for spot in spots), default=0)
        titles = (2 * band.inset + (len(band.frame.title) + 3) * _CHARACTER for band in self.bands)
        width = max(right - left + 2 * margin, 260, *titles)
        for spot in spots:
            spot.x += (width - left - right) / 2
        return width

    def _straighten(self, trunk: list[Spot]) -> None:
        """Cuts a line into the longest parts that have room to run straight down."""
        parts: list[tuple[float, float, list[Spot]]] = []
        for spot in trunk:
            row = self._rows[spot.row]
            place = row.index(spot)
            low = row[place - 1].x + _distance(row[place - 1], spot) if place else -math.inf
            high = row[place + 1].x - _distance(spot, row[place + 1]) if place + 1 < len(row) else math.inf
            part = [spot]
            if parts and max(low, parts[-1][0]) <= min(high, parts[-1][1]) + 0.01:
                least, most, part = parts.pop()
                low, high, part = max(low, least), min(high, most), [*part, spot]
            parts.append((low, high, part))
        for low, high, part in parts:
            x = max(low, min(high, fmean(spot.x for spot in part)))
            for spot in part:
                spot.x = x


def _distance(a: Spot, b: Spot) -> float:
    """The least between the middles of two neighbours."""
    return (a.width + b.width) / 2 + (_BOX_GAP if a.box or b.box else _LINE_GAP)


def _layers(boxes: list[Box]) -> list[list[Box]]:
    """Each box below the earlier ones that share a line with it. One that starts a flow waits for its first user."""
    ranks: dict[Box, int] = {}
    for box in boxes:
        above = (other for other in ranks if other in box.sources + box.fed_back or box in other.fed_back)
        ranks[box] = max((ranks[other] + 1 for other in above), default=0)
    for box in reversed(boxes):
        users = [ranks[user] for user in boxes if box in user.sources]
        if users and box.kind != "carried" and len(box.sources) <= len(users):
            ranks[box] = min(users) - 1
    return [[box for box in boxes if ranks[box] == rank] for rank in sorted(set(ranks.values()))]


def _labels(box: Box) -> tuple[str, str]:
    title, detail = (
        text[: LONGEST_LABEL - 1] + "…" if len(text) > LONGEST_LABEL else text for text in (box.title, box.type)
    )
    if box.links > 1:
        chains = box.count // box.links
        detail += f", {chains} chain{'s' * (chains > 1)} of {box.links}"
    return title + f" ×{box.count}" * (box.count > 1), detail


def _settle(row: list[Spot]) -> None:
    """Moves a row's spots as near to their neighbours as their order allows: an isotonic regression."""
    offsets = list(itertools.accumulate(itertools.starmap(_distance, itertools.pairwise(row)), initial=0.0))
    pools: list[tuple[float, float, int]] = []  # a place, its weight, and how many spots share it
    for spot, offset in zip(row, offsets):
        others = spot.above + spot.below or [spot]
        weights = [1 if spot.box or other.box else 6 for other in others]  # long lines should run straight
        place, weight, count = fmean([other.x for other in others], weights) - offset, float(sum(weights)), 1
        while pools and pools[-1][0] > place:
            before, share, number = pools.pop()
            place, weight, count = fmean([before, place], [share, weight]), share + weight, number + count
        pools.append((place, weight, count))
    for spot, offset, place in zip(row, offsets, (place for place, _, count in pools for _ in range(count))):
        spot.x = place + offset


def _path(way: list[Spot], backward: bool) -> str:
    def port(spot: Spot, towards: Spot) -> float:
        reach = max(spot.width / 2 - 18, 0)
        return spot.x + max(-reach, min(reach, (towards.x - spot.x) / 3)) + (10 if backward and spot.box else 0)

    x, y = port(way[0], way[1]), way[0].y + BOX_HEIGHT
    path = f"M{x:.0f} {y:.0f}"
    for upper, lower in itertools.pairwise(way):
        to, middle = port(lower, upper), (y + lower.y) / 2
        path += f"C{x:.0f} {middle:.0f} {to:.0f} {middle:.0f} {to:.0f} {lower.y:.0f}"
        x, y = to, lower.y + BOX_HEIGHT
        path += "" if lower.box else f"V{y:.0f}"
    return path
