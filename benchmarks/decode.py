"""One query on a cache of keys, which memory bounds."""

from __future__ import annotations

import torch

from wavegen.functional import attention_decode

from .case import Contest, normal

Tensor = torch.Tensor

_HEADS, _KV_HEADS, _DIM = 32, 8, 128


def _decode(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, table: Tensor | None = None) -> Tensor:
    return attention_decode(q, k, v, lengths, block_table=table)


def _plain_decode(q: Tensor, k: Tensor, v: Tensor, _: Tensor, table: Tensor | None = None) -> Tensor:
    if table is not None:
        k, v = (x[table].transpose(1, 2).flatten(2, 3) for x in (k, v))
    scores = q.view(len(q), _KV_HEADS, -1, _DIM) @ k.mT * _DIM**-0.5
    return (scores.softmax(-1) @ v).view(q.shape)


def _against_copy(batch: int, keys: int, page: int | None) -> Contest:
    """A copy of the keys reads and writes as many bytes as keys and values have together."""
    slots = page or keys
    pages = batch * keys // slots

    def inputs() -> list[Tensor]:
        caches = [normal(pages, _KV_HEADS, slots, _DIM) for _ in range(2)]
        lengths = torch.full((batch,), keys, dtype=torch.int32, device="cuda")
        table = [torch.randperm(pages, dtype=torch.int32, device="cuda").view(batch, -1)] if page else []
        return [normal(batch, _HEADS, 1, _DIM), *caches, lengths, *table]

    return Contest(
        f"batch {batch} x {keys} keys, {f'pages of {page}' if page else 'flat'}", inputs,
        _decode, lambda _, k, *__: k.clone(), _plain_decode,
        bytes_moved=2 * batch * keys * _KV_HEADS * _DIM * torch.bfloat16.itemsize,
    )  # fmt: skip


CASES = [_against_copy(batch, keys, page) for batch, keys in ((1, 131072), (64, 4096)) for page in (None, 16)]
