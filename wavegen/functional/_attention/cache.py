"""A cache of keys and values with the tensors that say where each sequence lies in it, and the checks of those."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

import wavegen as wg
from wavegen.functional._common import check_indices
from wavegen.kernels.kv_cache import Entry

from .positions import check_within

Tensor = torch.Tensor


def table_loop(paged: bool) -> dict[Any, int]:
    """The loop in which a kernel looks for a page outside the cache. A step is one 16-byte load a thread."""
    return {Entry: 512} if paged else {}


class Cache(NamedTuple):
    """k and v are `[pages, Hkv, page, dim]`. Without a block table, a sequence has one page: by default its own."""

    k: Tensor
    v: Tensor
    lengths: Tensor | None = None  # they count from slot 0, whatever `starts` are
    starts: Tensor | None = None
    block_table: Tensor | None = None
    batches: Tensor | None = None

    @property
    def page(self) -> int | None:
        return None if self.block_table is None else self.k.shape[2]

    @property
    def table(self) -> Tensor | None:
        return self.block_table if self.batches is None else self.batches[:, None]

    @property
    def capacity(self) -> int:
        return self.k.shape[2] * (1 if self.block_table is None else self.block_table.shape[1])

    def check_shapes(self, q: Tensor, batch: int, lengths_name: str) -> None:
        for name, x in (
            (lengths_name, self.lengths),
            ("cache_leftpad", self.starts),
            ("cache_batch_idx", self.batches),
        ):
            if x is not None:
                check_indices(q, **{name: x})
                if x.shape != (batch,):
                    raise wg.Error(f"{name} has shape {tuple(x.shape)}, but must be [{batch}], one for each sequence")
        if (table := self.block_table) is not None:
            check_indices(q, block_table=table)
            if table.dim() != 2 or table.shape[0] != batch:
                raise wg.Error(f"block_table has shape {tuple(table.shape)}, but must be [{batch}, pages for each]")
            if not self.k.shape[2]:
                raise wg.Error("the cache has pages of 0 keys, but a page must hold at least one")
            if self.batches is not None:
                raise wg.Error("cache_batch_idx is not supported with a block_table; pick the table's rows instead")

    def check_elements(self, lengths_name: str, queries: Any, left: int | None, added: int = 0) -> None:
        """Pages count from the first key that a query sees, or that is added. `queries` may differ by sequence."""
        if self.lengths is None:
            ends = torch.tensor([self.capacity], device="cpu")
        else:
            room = f" beside {added} new keys" * bool(added)
            check_within(lengths_name, self.lengths, self.capacity - added, f"which is what the cache holds{room}")
            ends = self.lengths.long() + added
        firsts = torch.zeros_like(ends)
        if self.starts is not None:
            check_within("cache_leftpad", firsts := self.starts, ends, "where its sequence ends")
        firsts = firsts if left is None else torch.maximum(firsts, ends - queries - left)
        firsts = torch.minimum(firsts, ends - added)
        used, last = (firsts < ends) & (torch.as_tensor(queries, device="cpu") + added > 0), len(self.k) - 1
        if self.batches is not None:
            check_within("cache_batch_idx", self.batches, last, "the cache's last batch", used)
        if (table := self.block_table) is not None:
            slots = torch.arange(table.shape[1], device="cpu") * self.k.shape[2]
            used = used[:, None] & (slots + self.k.shape[2] > firsts[:, None]) & (slots < ends[:, None])
            check_within("block_table", table, last, "the cache's last page", used)
