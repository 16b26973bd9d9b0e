"""What each transformation is worth: a user's kernel with it switched off, against the same kernel with it on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import examples.attention
import examples.gemm
import wavegen as wg

from .attention import against_sdpa
from .case import Contest, normal

B, H, M, N, K, D, E = wg.dims("B H M N K D E")
Tensor = torch.Tensor

# With their tiles fixed, or the compiler would choose others to make up for what is off.
gemm = examples.gemm.gemm.configure(grid={M: 128, N: 256}, loop={K: 64})
attention = examples.attention.attention.configure(grid={M: 128}, loop={N: 128})


def _named(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items())


def _multiply(kernel: Callable[..., None], a: Tensor, b: Tensor) -> Tensor:
    c = a.new_empty(len(a), len(b))
    kernel(a, b, c)
    return c


def _gemm(m: int, n: int, k: int, kernel: Any = gemm, **off: Any) -> Contest:
    return Contest(
        f"gemm {m}x{n}x{k}, {_named(off)}",
        lambda: [normal(m, k), normal(n, k)],
        partial(_multiply, kernel.configure(**off)),
        partial(_multiply, kernel),
        lambda a, b: a @ b.T,
        2 * m * n * k,
    )


def _attend(kernel: Callable[..., None], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out = torch.empty_like(q)
    kernel(q, k, v, out, q.shape[-1] ** -0.5, causal=True)
    return out


def _attention(**off: Any) -> Contest:
    return replace(
        against_sdpa(128, 4096, causal=True),
        name=f"causal attention, dim 128, length 4096, {_named(off)}",
        ours=partial(_attend, attention.configure(**off)),
        peer=partial(_attend, attention),
        counts_memory=False,
    )


@wg.kernel(grid={H: 1, M: 128}, loop={N: 128})
def _masked_products(
    q: wg.Memory[H, M, D], k: wg.Memory[H, N, D], v: wg.Memory[H, N, E], mask: wg.Memory[M, N], out: wg.Memory[H, M, E]
) -> None:
    @wg.iterate(N, init=0.0, where=lambda: wg.read(mask))
    def total(acc: wg.Value) -> wg.Value:
        return wg.mma(wg.mma(wg.read(q), wg.read(k)).to(v.dtype), wg.read(v), acc)

    wg.write(total, out)


def _skipping(name: str, kernel: Callable[..., None]) -> Contest:
    """Against the same kernel given a BlockMask, whose making is timed too. A quarter of the tiles are live."""

    def inputs() -> list[Tensor]:
        live = (torch.rand(64, 64, device="cuda") < 0.25).repeat_interleave(128, 0).repeat_interleave(128, 1)
        return [*(normal(16, 8192, 128) for _ in range(3)), live & (torch.rand_like(live, dtype=torch.float32) < 0.9)]

    def run(kernel: Callable[..., None], form: Callable[[Tensor], object], *inputs: Tensor) -> Tensor:
        out = torch.empty_like(inputs[0])
        kernel(*inputs[:3], form(inputs[3]), out)
        return out

    def reference(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return torch.stack([(a @ b.T * mask) @ c for a, b, c in zip(q, k, v)])

    ours, peer = partial(run, kernel, lambda mask: mask), partial(run, _masked_products, wg.BlockMask)
    return Contest(f"two masked products, {name}", inputs, ours, peer, reference)


_GEMM_SWITCHES = ("producer", "pipeline", "persistent", "staged_writes")
_ATTENTION_SWITCHES = (*_GEMM_SWITCHES, "turns", "ranges", "interior", "lane_sums", "balance")
CASES = [
    *(_gemm(4096, 4096, 4096, **{switch: False}) for switch in _GEMM_SWITCHES),
    _gemm(8192, 8192, 8192, band=1),
    _gemm(8192, 8192, 8192, cluster=1),
    _gemm(5000, 3000, 4104, cluster=1),
    _gemm(16, 1024, 65536, gemm.configure(grid={M: 16, N: 64}, loop={K: 256}, splits=8), splits=1),
    *(_attention(**{switch: False}) for switch in _ATTENTION_SWITCHES),
    _skipping("a plain mask", _masked_products),
    _skipping("skip=False", _masked_products.configure(skip=False)),
]
