"""One query on a cache of keys, which memory bounds."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

import wavegen as wg
from wavegen.functional import attention_decode
from wavegen.kernels.attention import B, G, M, N, Scoring
from wavegen.kernels.attention_decode import Part, decode
from wavegen.kernels.kv_cache import Entry

from .case import Contest, Function, normal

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
        f"batch {batch} x {keys} keys, {f'pages of {page}' if page else 'flat'}",
        inputs,
        _decode,
        lambda _, k, *__: k.clone(),
        _plain_decode,
        bytes_moved=2 * batch * keys * _KV_HEADS * _DIM * torch.bfloat16.itemsize,
    )


def _in_one_part(kernel: Function, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, table: Tensor) -> Tensor:
    out, page, members = torch.empty_like(q), k.shape[2], _HEADS // _KV_HEADS
    kernel(
        *(q.view(len(q), _KV_HEADS, members, 1, _DIM), k, v, None, lengths, None, table, None, None),
        *(out.view(len(q), _KV_HEADS, members, 1, _DIM), None, None, None, None),
        *(len(q), 1, members, 1, page * table.shape[1]),
        *(_DIM**-0.5, 1.0, 0, 0, None),
        scoring=Scoring(False, False, False, late_scale=True),
        page=page,
    )
    return out


def _tma_against_copies(page: int) -> Contest:
    """The library's kernel and tiles, with the choice between the two taken from the compiler."""
    kernel = wg.kernel(decode, grid={B: 1, Part: 1, G: 1, M: 16}, loop={N: 64, Entry: 512})
    ours, peer = (partial(_in_one_part, kernel.configure(stages=3, producer=tma)) for tma in (True, False))
    case = _against_copy(64, 4096, page)
    return replace(case, name=f"{case.name}, producer=True against False", ours=ours, peer=peer)


CASES = [
    *(_against_copy(batch, keys, page) for batch, keys in ((1, 131072), (64, 4096)) for page in (None, 16, 64)),
    *map(_tma_against_copies, (16, 32, 64)),
]
