"""Attention under a mask and a bias of full size, of whose tiles only a share is live.

Each case runs every share, so that FlexAttention is compiled once for each direction.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import wavegen as wg
from wavegen.functional import attention

from .backward import backward_of, gradients_by_key_head, split_by_key_head
from .case import Function, Result, check, normal
from .timing import Call, Race, race_on_device

Tensor = torch.Tensor

HEADS, KEY_HEADS, DIM = 16, 4, 128
_TILE = 128
_LIVE_SHARES = (1.0, 0.25, 0.1)
_KEPT_IN_A_LIVE_TILE = 0.9
# With its defaults, FlexAttention's backward pass runs out of shared memory.
FLEX_OPTIONS = {"fwd_BLOCK_M": 128, "fwd_BLOCK_N": 64, "fwd_num_stages": 3, "bwd_num_stages": 2}


@dataclass(frozen=True)
class Forward:
    name = "forward"
    length: int = 8192
    device: str = "cuda"
    race: Race = race_on_device
    backend: SDPBackend = SDPBackend.CUDNN_ATTENTION

    def warm(self) -> None:
        inputs = _inputs(_LIVE_SHARES[-1], self.length, self.device)
        with sdpa_kernel(self.backend):
            for contenders in self._races(*inputs).values():
                for call in contenders:
                    call()
        _reference(*inputs)

    def measure(self) -> list[Result]:
        results = []
        for share in _LIVE_SHARES:
            inputs = _inputs(share, self.length, self.device)
            for form, contenders in self._races(*inputs).items():
                check(contenders[0](), _reference, inputs)
                with sdpa_kernel(self.backend):
                    ours, flex, sdpa = self.race(contenders)
                peers = {"FlexAttention": flex, "SDPA": sdpa}
                results.append(Result(f"forward, {share:.0%}, {form}", ours, min(flex, sdpa), others=peers))
        return results

    def _races(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bias: Tensor) -> dict[str, Sequence[Call]]:
        build = partial(_flex_mask, _compiled(create_block_mask), mask)
        # SDPA gets its one additive mask for free. With key heads as its batch, a group's heads share that mask too.
        queries, keys, values, merged = (
            x.view(k.shape[1], -1, *x.shape[2:]) for x in (q, k, v, bias.masked_fill(~mask, -torch.inf))
        )
        sdpa = partial(scaled_dot_product_attention, queries, keys, values, merged, enable_gqa=True)
        return {
            "given a frozen BlockMask": [
                partial(attention, q, k, v, wg.BlockMask(mask).frozen(), bias),
                partial(_flex, q, k, v, build(), bias),
                sdpa,
            ],
            "from a plain mask": [partial(attention, q, k, v, mask, bias), lambda: _flex(q, k, v, build(), bias), sdpa],
        }


@dataclass(frozen=True)
class Backward:
    """SDPA is no peer here: on cuDNN it gives no bias gradient, and its other backends are slower throughout."""

    name = "backward"
    length: int = 8192
    device: str = "cuda"
    race: Race = race_on_device

    def warm(self) -> None:
        inputs = self._inputs(_LIVE_SHARES[-1])
        for call in self._contenders(*inputs):
            call()
        gradients_by_key_head(plain_attention)(*inputs)

    def measure(self) -> list[Result]:
        results = []
        for share in _LIVE_SHARES:
            inputs = self._inputs(share)
            contenders = self._contenders(*inputs)
            check(contenders[0](), gradients_by_key_head(plain_attention), inputs)
            ours, flex = self.race(contenders)
            results.append(Result(f"backward, {share:.0%}, with the bias gradient", ours, flex))
        return results

    def _inputs(self, share: float) -> list[Tensor]:
        inputs = _inputs(share, self.length, self.device)
        return [*inputs, torch.randn_like(inputs[0])]

    def _contenders(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bias: Tensor, d_out: Tensor) -> list[Call]:
        def given(function: Function, summary: object) -> Call:
            return backward_of(lambda q, k, v, bias: function(q, k, v, summary, bias), q, k, v, bias, d_out)

        return [given(attention, wg.BlockMask(mask).frozen()), given(_flex, _flex_mask(create_block_mask, mask))]


def _inputs(share: float, length: int, device: str) -> list[Tensor]:
    torch.manual_seed(0)
    q, k, v = (normal(1, heads, length, DIM, device=device) for heads in (HEADS, KEY_HEADS, KEY_HEADS))
    bias, tiles = normal(1, KEY_HEADS, length, length, device=device), length // _TILE
    live = torch.rand(1, KEY_HEADS, tiles, tiles, device=q.device) < share
    live = live.repeat_interleave(_TILE, 2).repeat_interleave(_TILE, 3)
    return [q, k, v, live & (torch.rand(bias.shape, device=q.device) < _KEPT_IN_A_LIVE_TILE), bias]


def plain_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bias: Tensor) -> Tensor:
    """For one key head, which broadcasts."""
    scores = (q @ k.mT * q.shape[-1] ** -0.5 + bias).masked_fill(~mask, -torch.inf)
    return scores.softmax(-1).masked_fill(~mask, 0) @ v


def _reference(*inputs: Tensor) -> Tensor:
    return torch.cat([plain_attention(*part) for part in split_by_key_head(inputs)], dim=1)


@cache
def _compiled(function: Function) -> Function:
    compiled = torch.compile(function, dynamic=False)
    torch._functorch.config.donated_buffer = False  # or a backward pass could run only once for each forward pass
    return compiled


def _flex_mask(create: Function, mask: Tensor) -> Any:
    def kept(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return mask[batch, head // (HEADS // KEY_HEADS), query, key]

    return create(kept, 1, HEADS, *mask.shape[2:], device=mask.device)


def _flex(q: Tensor, k: Tensor, v: Tensor, block_mask: Any, bias: Tensor) -> Tensor:
    def biased(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score + bias[batch, head // (HEADS // KEY_HEADS), query, key]

    return _compiled(flex_attention)(q, k, v, biased, block_mask, enable_gqa=True, kernel_options=FLEX_OPTIONS)


CASES: list[Forward | Backward] = [Forward(), Backward()]
