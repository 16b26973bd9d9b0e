"""The errors that wavegen raises on purpose, and the source locations that they show."""

from __future__ import annotations

import linecache
from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    """A line of the user's Python."""

    file: str
    line: int

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f'File "{self.file}", line {self.line}' + (f"\n    {source}" if source else "")


class Error(Exception):
    """The base of every error raised on purpose."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        # Not through `super()`, which torch.compile would complain of in the message's place.
        self.args = (message if location is None else f"{message}\n  {location}",)
        self.message = message
        self.location = location


class ScheduleError(Error, ValueError):
    """A schedule that the target cannot meet."""


class CompilerError(Error):
    """A fault of wavegen itself: one stage made something that the next cannot take."""
