"""The library's ops, whose warm calls replay a tape."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import are_deterministic_algorithms_enabled

from wavegen.ir import Error
from wavegen.language.torch_op.base import Gradient, Op
from wavegen.runtime.block_mask import BlockMask, described
from wavegen.runtime.calling.fingerprint import fingerprint
from wavegen.runtime.calling.tape import Replay, Tape, recording
from wavegen.runtime.memo import Memo
from wavegen.runtime.torch_link.eager import has_elements, is_watched
from wavegen.runtime.torch_link.internals import are_transforms_active, is_dual_level_open, schema_arguments
from wavegen.simulator import active_simulation

from ._autocast import Autocast, autocast_device

Tensor = torch.Tensor

_REMEMBERED_GEOMETRIES = 1024


class LibraryOp(Op):
    """It writes only to its `mutated` arguments, and what it launches follows from geometry and never from elements.

    Its first argument is a tensor, a bool tensor is a mask, and the caller has checked the types of the other values.
    """

    def __init__(
        self,
        signature: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        gradient: Gradient | None = None,
        autocast: Autocast | None = None,
        mutated: Sequence[str] = (),
    ) -> None:
        name, schema = signature.split("(", 1)
        super().__init__(f"wavegen::{name}", f"({schema}", run, fake, gradient, mutated)
        self._replays: Memo[Replay] = Memo(_REMEMBERED_GEOMETRIES)
        self._autocast, self._names = autocast, [argument.name for argument in schema_arguments(self.overload)]
        for key in ("AutocastCPU", "AutocastCUDA") if autocast else ():
            torch.library.impl(self._name, key, partial(self._under_autocast, key.removeprefix("Autocast").lower()))

    def __call__(self, *args: Any) -> Any:
        if is_watched():  # the dispatcher casts, so a graph follows the autocast that it runs under
            return super().__call__(*args)
        cast = self._cast(args)
        if not (are_transforms_active() or is_dual_level_open()) and (replay := self._replays.get(_tape_key(cast))):
            return replay(cast)
        return super().__call__(*cast)

    def _cast(self, args: Sequence[Any]) -> Sequence[Any]:
        return self._autocast.applied(self._names, args) if self._autocast else args

    def _under_autocast(self, device: str, *args: Any) -> Any:
        cast = self._cast(args)
        with torch.autocast(device, enabled=False):
            return self.overload(*cast)

    def _backward(self, context: Any, *d_results: Tensor | None) -> tuple[Tensor | None, ...]:
        """In the dtypes of the forward pass, whatever is on now."""
        device = autocast_device(next((each for each in d_results if each is not None), None))
        with torch.autocast(device, enabled=False) if device else nullcontext():
            return super()._backward(context, *d_results)

    def _launch(self, args: Sequence[Any]) -> Any:
        key = _tape_key(args)
        if key is None:
            return self._run(*args)
        if replay := self._replays.get(key):
            return replay(args)
        with recording(tape := Tape(args)):
            results = self._run(*args)
        self._replays.put(key, tape.replay(results) or super()._launch)
        return results

    def _export(self, args: Sequence[Any]) -> Any:
        for x in map(described, args):
            if isinstance(x, Tensor) and not all(isinstance(size, int) for size in x.shape):
                raise Error(f"{self._name} picks its kernels by shape, so it exports to IREE only with static lengths")
        # torch leaves a global's tensor real until an op takes it, but the module will not run on that address.
        traced = [x.detach() if isinstance(x, Tensor) and has_elements(x) else x for x in args]
        return super()._export(self._cast(traced))

    def _received(self, x: Any) -> Any:
        is_mask = isinstance(x, BlockMask) or (isinstance(x, Tensor) and x.dtype == torch.bool)
        return BlockMask._of(x) if is_mask else x

    def _may_be_mask(self, name: str) -> bool:
        return name == "mask"

    def _bits_of(self, mask: BlockMask) -> Tensor | None:
        """Every mask is summarised here, so a plain one needs no marker."""
        return mask._bits


def _tape_key(args: Sequence[Any]) -> Hashable:
    """None if the call is not to be replayed."""
    if active_simulation():
        return None
    key: list[Hashable] = [are_deterministic_algorithms_enabled()]
    try:
        addresses = fingerprint(args, key, True)
    except (AttributeError, RuntimeError, TypeError):  # for the dispatcher, autograd or the checks to deal with
        return None
    if len(set(addresses)) < len(addresses):  # a tape cannot tell apart arguments that start at one address
        key.append(tuple(map(addresses.index, addresses)))
    return tuple(key)
