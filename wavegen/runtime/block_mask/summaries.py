"""How long the summaries of a mask are kept, and who may read them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Protocol

import torch

from wavegen.forking import new_lock
from wavegen.ir import Summary
from wavegen.runtime.launching.streams import StreamOrder, current_capture, current_stream


class Tables(Protocol):
    """What has been made of one mask, for any shape that it expands to. It is made on the current stream."""

    def find(self, summary: Summary, shape: torch.Size) -> torch.Tensor | None: ...
    def make(self, summary: Summary, shape: torch.Size) -> torch.Tensor: ...
    def tensors(self) -> Iterable[torch.Tensor]: ...


class Summaries:
    """Those of one call, with its backward pass. Another stream or capture makes its own, so they need no events."""

    def __init__(self, new_tables: Callable[[], Tables], device: torch.device) -> None:
        self._new_tables, self._device = new_tables, device
        self._latest: dict[tuple[int, int | None], Tables] = {}

    def hold_now(self) -> bool:
        return True

    def wait(self) -> None:
        """Order the current stream after all that wavegen has written for this mask."""

    def table(self, summary: Summary, shape: torch.Size) -> torch.Tensor:
        place = current_stream(self._device), current_capture(self._device)
        if (tables := self._latest.get(place)) is None:
            tables = self._new_tables()
            self._latest = {place: tables}
        table = tables.find(summary, shape)
        return tables.make(summary, shape) if table is None else table


class CapturedSummaries(Summaries):
    """Of a mask that was frozen during a capture. Each replay writes its bits anew, so only graphs can keep them."""

    def hold_now(self) -> bool:
        return current_capture(self._device) is not None


class KeptSummaries(Summaries):
    """Of a frozen mask, for all streams. What a capture makes is written only by its replays, so it stays with that."""

    def __init__(self, new_tables: Callable[[], Tables], bits: torch.Tensor) -> None:
        super().__init__(new_tables, bits.device)
        self.bits, self.first_stream = bits, current_stream(bits.device)
        self._kept, self._order, self._lock = new_tables(), StreamOrder(bits.device), new_lock()
        self._order.record([bits])

    def wait(self) -> None:
        with self._lock:
            self._order.wait()

    def table(self, summary: Summary, shape: torch.Size) -> torch.Tensor:
        with self._lock:
            self._order.wait()
            if (table := self._kept.find(summary, shape)) is not None:
                return table
            if current_capture(self._device) is not None:
                return super().table(summary, shape)
            try:
                return self._kept.make(summary, shape)
            finally:
                self._order.record([self.bits, *self._kept.tensors()])
