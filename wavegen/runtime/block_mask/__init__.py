"""`wg.BlockMask`: a bool tensor with summaries of its tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, final
from weakref import WeakValueDictionary

import torch
from torch.compiler import is_dynamo_compiling, is_exporting

from wavegen.ir import Summary
from wavegen.ops.context import refuse
from wavegen.runtime.launching.streams import current_capture, current_stream
from wavegen.runtime.torch_link.addressable import check_tensor
from wavegen.runtime.torch_link.eager import has_elements, is_watched

from .bits import expanded_bits, pack, packed_axis, unpack, without_repeats
from .summaries import CapturedSummaries, KeptSummaries, Summaries, Tables

Tensor = torch.Tensor

# By the address of the bits, which each keeps alive and nothing writes to.
_KEPT: WeakValueDictionary[tuple[torch.device, int], KeptSummaries] = WeakValueDictionary()


@final
class BlockMask:
    """Stands for a bool tensor that a kernel reads. A loop under it visits no empty tile, and loads no full one.

    Each call summarises the tensor as it is then, on its device and with no host synchronisation. For many calls
    under one mask, use `frozen()`.
    """

    __slots__ = ("_bits", "_like", "_stored", "_summaries")

    _like: Tensor  # the mask; or if it is frozen, a stand-in with its shape, dtype and device
    _bits: Tensor | None  # a frozen mask's copy
    _stored: Tensor  # what a kernel addresses: the mask, or a view of the bits
    _summaries: Summaries | None  # None where each call makes its own

    # Kernels make the tables, and the language is built on this module. So the package supplies the class.
    _new_tables: ClassVar[Callable[[BlockMask], Tables]]

    def __init__(self, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor):
            raise refuse(f"wg.BlockMask takes a bool torch.Tensor, not {type(tensor).__name__}")
        if tensor.dtype != torch.bool:
            raise refuse(f"wg.BlockMask takes a bool tensor, where True keeps, not one of {tensor.dtype}")
        _check_if_real(tensor)
        self._like, self._bits, self._stored, self._summaries = tensor, None, tensor, None

    def frozen(self) -> BlockMask:
        """A mask that owns a copy, packed to a bit an element, and keeps its summaries. No later change reaches it."""
        if self._bits is not None:
            return self
        tensor = self._like
        if hasattr(tensor, "device_mesh"):
            raise refuse("a DTensor cannot be frozen; freeze its full_tensor()")
        if is_exporting() or torch.jit.is_tracing():  # such a program may be given other strides and lengths
            return BlockMask._of_bits(tensor.clone(), tensor.shape)
        if is_dynamo_compiling():
            return BlockMask._of_bits(pack(without_repeats(tensor)), tensor.shape)
        _check_if_real(tensor)
        with torch.inference_mode(False):  # so that autograd may save the bits later
            return _owning(pack(without_repeats(tensor)), tensor.shape)

    @property
    def tensor(self) -> Tensor:
        """The mask itself. A frozen one unpacks a new copy."""
        if self._bits is None:
            return self._like
        if not is_dynamo_compiling() and self._summaries:
            self._summaries.wait()
        return unpack(self._bits, self._like.shape)

    @property
    def shape(self) -> torch.Size:
        return self._like.shape

    def __repr__(self) -> str:
        kind = "BlockMask" if self._bits is None else "frozen BlockMask"
        return f"<{kind} of shape {tuple(self.shape)} on {self._like.device}>"

    def __reduce__(self) -> tuple[Callable[..., BlockMask], tuple[Any, ...]]:
        if self._bits is None:
            return BlockMask, (self._like,)
        self._slot(None)
        return _owning, (self._bits, tuple(self.shape))

    @staticmethod
    def _of(mask: BlockMask | Tensor) -> BlockMask:
        """The mask for one call and its backward pass, whose kernels all share its summaries."""
        if not isinstance(mask, BlockMask):
            mask = _made(mask, None, mask, None)
        if is_dynamo_compiling() or (mask._summaries and mask._summaries.hold_now()):
            return mask
        return mask._with(Summaries(mask._table_maker(), mask._like.device))

    @staticmethod
    def _of_bits(bits: Tensor, shape: Sequence[int]) -> BlockMask:
        """A frozen mask that keeps no summaries."""
        return _made(bits.new_empty((), dtype=torch.bool).expand(shape), bits, expanded_bits(bits, shape), None)

    @staticmethod
    def _from_dispatcher(like: Tensor, bits: Tensor) -> BlockMask:
        """A frozen mask passes torch's dispatcher as two tensors.

        Only the stream that froze it finds its summaries. On another, torch.compile may be warming up a CUDA graph,
        whose pool must not keep them, and which may later be replayed for another mask at the same address.
        """
        kept = _KEPT.get((bits.device, bits.data_ptr())) if has_elements(bits) else None
        if kept and (kept.bits.shape != bits.shape or kept.first_stream != current_stream(bits.device)):
            kept.wait()
            kept = None
        return _made(like, bits, expanded_bits(bits, like.shape), kept)

    @property
    def _packed_axis(self) -> int | None:
        axis = None if self._bits is None else packed_axis(self._bits, self.shape)
        return None if axis is None else axis + len(self.shape)

    def _with(self, summaries: Summaries | None) -> BlockMask:
        return _made(self._like, self._bits, self._stored, summaries)

    def _table_maker(self) -> Callable[[], Tables]:
        return partial(BlockMask._new_tables, self._with(None))

    def _expanded(self, shape: Sequence[int]) -> BlockMask:
        """As `tensor.expand(shape)`. The two share their summaries, which are of the source: a view may be empty."""
        try:
            like = self._like.expand(shape)
        except RuntimeError:
            raise refuse(f"a mask of shape {tuple(self.shape)} does not broadcast to {tuple(shape)}") from None
        return _made(
            like, self._bits, like if self._bits is None else expanded_bits(self._bits, shape), self._summaries
        )

    def _slot(self, summary: Summary | None) -> Tensor:
        """What a launch takes: a table, or the mask's own memory."""
        if summary:
            summaries = BlockMask._of(self)._summaries
            assert summaries is not None
            return summaries.table(summary, self._like.shape)
        if self._summaries:
            self._summaries.wait()
        return self._stored


def unwrapped(x: Any) -> Any:
    """With a tensor in the place of a BlockMask."""
    return x.tensor if isinstance(x, BlockMask) else x


def described(x: Any) -> Any:
    """The same for free, but good only for the shape, the dtype and the device."""
    return x._like if isinstance(x, BlockMask) else x


def _check_if_real(tensor: Tensor) -> None:
    if not is_watched() and has_elements(tensor):
        check_tensor("mask", tensor)


def _made(like: Tensor, bits: Tensor | None, stored: Tensor, summaries: Summaries | None) -> BlockMask:
    mask = object.__new__(BlockMask)
    mask._like, mask._bits, mask._stored, mask._summaries = like, bits, stored, summaries
    return mask


def _owning(bits: Tensor, shape: Sequence[int]) -> BlockMask:
    """A frozen mask of bits that the current stream has just written."""
    mask = BlockMask._of_bits(bits, shape)
    if not has_elements(bits) or not bits.numel():
        return mask
    if current_capture(bits.device) is not None:
        return mask._with(CapturedSummaries(mask._table_maker(), bits.device))
    _KEPT[bits.device, bits.data_ptr()] = kept = KeptSummaries(mask._table_maker(), bits)
    return mask._with(kept)
