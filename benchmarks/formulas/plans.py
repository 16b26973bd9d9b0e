"""Attention's backward pass with five products, which adds to dQ in no fixed order, beside the seven that do not.

The ratio is cuDNN's time over that of five products. `wavegen/planning/order.py` says which plan is the default.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from wavegen.planning.order import trading_order

from .. import attention as library
from ..backward import Backward, backward_of, gradients_by_key_head
from ..case import Result, check
from ..timing import Call, Race, race_on_device
from .attention import BACKWARD_CASES


def _planned(call: Call, trades_order: bool) -> Call:
    def planned() -> object:
        with trading_order(trades_order):
            return call()

    return planned


@dataclass(frozen=True)
class Plans(Backward):
    by_hand: Callable[..., torch.Tensor]
    race: Race = race_on_device
    backend: SDPBackend = SDPBackend.CUDNN_ATTENTION

    def measure(self) -> list[Result]:
        inputs = self._inputs()
        contenders = self._contenders(inputs)
        for plan in contenders[:2]:
            check(plan(), gradients_by_key_head(self.forward.reference), inputs)
        five, seven, by_hand, peer = self.race(contenders)
        assert self.forward.flops
        others = {"seven products": seven, "the library": by_hand}
        return [Result(self.name, five, peer, 2.5 * self.forward.flops, others=others)]

    def _contenders(self, inputs: Sequence[torch.Tensor]) -> list[Call]:
        ours = backward_of(self.forward.ours, *inputs)
        with sdpa_kernel(self.backend):  # the forward pass decides which backward pass runs
            peer = backward_of(self.forward.peer, *inputs)
        return [_planned(ours, True), _planned(ours, False), backward_of(self.by_hand, *inputs), peer]


CASES = [Plans(case.forward, by_hand.ours) for case, by_hand in zip(BACKWARD_CASES, library.CASES, strict=True)]
