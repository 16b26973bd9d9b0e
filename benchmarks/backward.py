"""Attention's backward pass alone, on the cases of the forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import attention
from .case import Contest, Function, Result, check
from .timing import Call, race_on_device


def backward_of(function: Function, *inputs: torch.Tensor) -> Function:
    """Runs the forward pass now, and gives a call that runs the backward pass. The last input is the upstream one."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs[:-1]]
    wanted = [x for x in leaves if x.requires_grad]
    return partial(torch.autograd.grad, function(*leaves), wanted, inputs[-1], retain_graph=True)


def gradients_by_key_head(function: Function) -> Function:
    """The scores of all heads together would not fit in memory."""

    def gradients(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        parts = [backward_of(function, *part)() for part in split_by_key_head(inputs)]
        return tuple(torch.cat(each, dim=1) for each in zip(*parts))

    return gradients


def split_by_key_head(inputs: Sequence[torch.Tensor]) -> list[tuple[torch.Tensor, ...]]:
    return list(zip(*(x.chunk(inputs[1].shape[1], dim=1) for x in inputs)))


@dataclass(frozen=True)
class Backward:
    forward: Contest

    @property
    def name(self) -> str:
        return self.forward.name

    def warm(self) -> None:
        inputs = self._inputs()
        for call in self._contenders(inputs):
            call()
        gradients_by_key_head(self.forward.reference)(*inputs)

    def measure(self) -> list[Result]:
        inputs = self._inputs()
        contenders = self._contenders(inputs)
        check(contenders[0](), gradients_by_key_head(self.forward.reference), inputs)
        ours, cudnn, flash = race_on_device(contenders)
        assert self.forward.flops
        return [Result(self.name, ours, cudnn, 2.5 * self.forward.flops, others={"FlashAttention-2": flash})]

    def _inputs(self) -> list[torch.Tensor]:
        torch.manual_seed(0)
        q, k, v = self.forward.inputs()
        return [q, k, v, torch.randn_like(q)]

    def _contenders(self, inputs: Sequence[torch.Tensor]) -> list[Call]:
        calls = [backward_of(self.forward.ours, *inputs)]
        for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
            with sdpa_kernel(backend):  # the forward pass decides which backward pass runs
                calls.append(backward_of(self.forward.peer, *inputs))
        return calls


CASES = [Backward(case) for case in attention.CASES]
