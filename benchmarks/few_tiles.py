"""Library calls whose results have too few tiles to fill a device, or whose rows are too long for a workgroup."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from wavegen.functional import attention, matmul, softmax

from .case import Function, Result, check, compiled, normal
from .timing import Call, race_on_device

_BACKENDS = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


@dataclass(frozen=True)
class AgainstBest:
    """The peer is the fastest of those that take the inputs. `inputs(device, small)` makes them."""

    name: str
    inputs: Callable[[str, bool], list[Tensor]]
    ours: Function
    reference: Function
    peers: Mapping[str, Function]

    def warm(self) -> None:
        self._contenders()

    def measure(self) -> list[Result]:
        ours, peers = self._contenders()
        seconds, *others = race_on_device([ours, *peers.values()])
        return [Result(self.name, seconds, min(others), others=dict(zip(peers, others)))]

    def _contenders(self) -> tuple[Call, dict[str, Call]]:
        torch.manual_seed(0)
        inputs, peers = self.inputs("cuda", False), dict[str, Call]()
        check(self.ours(*inputs), self.reference, inputs)
        for name, peer in self.peers.items():
            with suppress(RuntimeError):  # a back end of SDPA that does not take them
                peer(*inputs)
                peers[name] = partial(peer, *inputs)
        return partial(self.ours, *inputs), peers


def _normal(device: str, *shape: int) -> Tensor:
    return normal(*shape, device=device).bfloat16()


def _product(m: int, n: int, k: int, transposed: bool = False) -> AgainstBest:
    def inputs(device: str, small: bool) -> list[Tensor]:
        rows, columns, depth = (64, 64, 2048) if small else (m, n, k)
        a = _normal(device, depth, rows).T if transposed else _normal(device, rows, depth)
        return [a, _normal(device, depth, columns)]

    name = f"{m}x{n}x{k} a{'.T' if transposed else ''} @ b"
    return AgainstBest(name, inputs, matmul, torch.matmul, {"cuBLAS": torch.matmul})


def _grouped(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    scores = q.reshape(*k.shape[:2], -1, q.shape[3]) @ k.mT * q.shape[3] ** -0.5
    return ((scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1) @ v).view(q.shape)


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def _attention(name: str, inputs: Callable[[str, bool], list[Tensor]]) -> AgainstBest:
    def ours(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return attention(q, k, v, mask=mask)

    peers = {backend.name: partial(_sdpa, backend) for backend in _BACKENDS}
    return AgainstBest(f"attention, {name}, 32 heads over 8", inputs, ours, _grouped, peers)


def _few_queries(device: str, small: bool) -> list[Tensor]:
    heads, groups, queries, keys, dim = (2, 1, 64, 1024, 64) if small else (32, 8, 128, 32768, 128)
    return [_normal(device, 1, heads, queries, dim), *(_normal(device, 1, groups, keys, dim) for _ in range(2))]


def _one_padded_query(device: str, small: bool) -> list[Tensor]:
    """Each sequence is padded on the left, by up to a quarter."""
    batch, heads, groups, keys, dim = (2, 2, 1, 512, 64) if small else (8, 32, 8, 8192, 128)
    mask = torch.arange(keys, device=device) >= torch.randint(keys // 4, (batch, 1, 1, 1), device=device)
    return [_normal(device, batch, heads, 1, dim), *(_normal(device, batch, groups, keys, dim) for _ in range(2)), mask]


def _plain_softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def _softmax(rows: int, length: int) -> AgainstBest:
    peers = {"eager": _plain_softmax, "torch.compile": lambda x: compiled(_plain_softmax)(x)}

    def inputs(device: str, small: bool) -> list[Tensor]:
        return [_normal(device, 1 if small else rows, length)]

    return AgainstBest(f"softmax {rows}x{length}", inputs, softmax, _plain_softmax, peers)


CASES = [
    _product(768, 768, 32768, transposed=True),
    _product(64, 4096, 14336),
    _product(768, 3072, 768),
    _attention("128 queries on 32768 keys", _few_queries),
    _attention("1 query on 8192 padded keys, batch 8", _one_padded_query),
    _softmax(8, 131072),
    _softmax(4096, 50257),
]
