"""The library's ops, whose warm calls replay a tape."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _get_deterministic_algorithms, is_grad_enabled
from torch.autograd import forward_ad

from wavegen.ir import Error
from wavegen.runtime.block_mask import BlockMask, described
from wavegen.runtime.eager import PLAIN_TENSORS, is_watched
from wavegen.runtime.memo import Memo
from wavegen.runtime.signature import ALIGNMENT, BEYOND_OFFSETS
from wavegen.runtime.tape import Replay, Tape, recording
from wavegen.runtime.torch_op import Gradient, Op
from wavegen.simulator import active_simulation

Tensor = torch.Tensor

_REMEMBERED_GEOMETRIES = 1024
_OPTIONS = frozenset({type(None), bool, int, float, str, torch.dtype})


class LibraryOp(Op):
    """It writes to none of its arguments, and what it launches follows from their geometry and never their elements.

    Its first argument is a tensor, a bool tensor is a mask, and the caller has checked the types of the other values.
    """

    def __init__(
        self, signature: str, run: Callable[..., Any], fake: Callable[..., Any], gradient: Gradient | None = None
    ) -> None:
        name, schema = signature.split("(", 1)
        super().__init__(f"wavegen::{name}", f"({schema}", run, fake, gradient)
        self._replays: Memo[Replay] = Memo(_REMEMBERED_GEOMETRIES)

    def __call__(self, *args: Any) -> Any:
        watched = is_watched() or _are_functorch_transforms_active() or forward_ad._current_level >= 0
        if not watched and (replay := self._replays.get(_geometry(args))):
            return replay(args)
        return super().__call__(*args)

    def _launch(self, args: Sequence[Any]) -> Any:
        key = _geometry(args)
        if key is None:
            return self._run(*args)
        replay = self._replays.get(key)
        return replay(args) if replay else self._record(key, args)

    def _record(self, key: Hashable, args: Sequence[Any]) -> Any:
        with recording(tape := Tape(args)):
            results = self._run(*args)
        self._replays.put(key, tape.replay(results, partial(self._record, key)) or super()._launch)
        return results

    def _export(self, args: Sequence[Any]) -> Any:
        for x in map(described, args):
            if isinstance(x, Tensor) and not all(isinstance(size, int) for size in x.shape):
                raise Error(f"{self._name} picks its kernels by shape, so it exports to IREE only with static lengths")
        return super()._export(args)

    def _received(self, x: Any) -> Any:
        is_mask = isinstance(x, BlockMask) or (isinstance(x, Tensor) and x.dtype == torch.bool)
        return BlockMask._of(x) if is_mask else x

    def _may_be_mask(self, name: str) -> bool:
        return name == "mask"


def _geometry(args: Sequence[Any]) -> Hashable:
    """All that a call's checks and launches depend on. None if it is not to be replayed."""
    if active_simulation():
        return None
    key: list[Hashable] = [_get_deterministic_algorithms()]
    try:
        for x in args:
            kind = type(x)
            if kind in _OPTIONS:
                key.append(x)
                continue
            if kind is BlockMask:
                if x._bits is not None:
                    key.append(x.shape)
                x = x._stored
                kind = type(x)
            if kind not in PLAIN_TENSORS or (x.requires_grad and is_grad_enabled()):
                return None
            address = x.data_ptr()
            held = address > BEYOND_OFFSETS or address != x.storage_offset() * x.itemsize
            key += x.dtype, x.shape, x.stride(), x.device, x.is_neg(), address % ALIGNMENT if held else None
    except RuntimeError:  # a tensor with no address or no strides, which the checks will refuse
        return None
    return tuple(key)
