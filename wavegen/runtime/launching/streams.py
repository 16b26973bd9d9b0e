"""Which CUDA stream and graph capture a call belongs to, and the order between streams. The CPU is one stream."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from wavegen.runtime.torch_link.internals import current_raw_stream


def current_stream(device: torch.device) -> int:
    return current_raw_stream(device.index) if device.type == "cuda" else 0


def current_capture(device: torch.device) -> int | None:
    """The number of the graph capture that the current stream takes part in. The default stream takes part in none."""
    if not (stream := current_stream(device)):
        return None
    from .cuda_context import capture_number  # the bindings are slow to import, and missing on macOS

    number = capture_number(stream, device.index)
    return None if number < 0 else number


class StreamOrder:
    """Lets any stream read tensors that one stream has written."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: list[torch.Tensor] = []
        self._ordered = {current_stream(device)}  # the streams whose next work comes after the writes

    def record(self, tensors: Iterable[torch.Tensor]) -> None:
        """The current stream, which is not capturing, has written these or waited for them."""
        if self._device.type == "cuda":
            self._written = torch.cuda.current_stream(self._device).record_event()
            self._tensors, self._ordered = list(tensors), {current_stream(self._device)}

    def wait(self) -> None:
        if current_stream(self._device) in self._ordered:
            return
        if current_capture(self._device) is not None:  # a graph cannot wait for work outside it, so the host does
            from .cuda_context import on_device, relaxed_capture

            with on_device(self._device.index), relaxed_capture():
                self._written.synchronize()
            return
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(self._written)
        for tensor in self._tensors:  # or their memory could be reused while this stream still reads it
            tensor.record_stream(stream)
        self._ordered.add(stream.cuda_stream)
