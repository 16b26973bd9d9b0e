"""`wavegen.flash_attn` on caches: decoding, appending, and packed queries on pages."""

from itertools import accumulate, pairwise

import numpy
import pytest
import torch
from accuracy import assert_replays, check, on_gpu, placed
from flash_support import Draw, integers, plain_rotary, plain_sequence, seeds, slopes_of
from support import assert_close, assert_equal, normal

import wavegen as wg
from wavegen.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from wavegen.functional._attention import paged

BATCH = 3


class Layout:
    """A drawn way to keep sequences in a cache, with spare pages or batches."""

    def __init__(self, draw, batch, capacity, page):
        self.table = self.batches = None
        if page:
            entries = -(-capacity // page)
            self.table = torch.randperm(batch * entries + 2)[2:].view(batch, entries)
        elif draw.random() < 0.5:
            self.batches = torch.randperm(batch + 2)[2:]
        self.shape = (self.table.numel() + 2, page) if page else (batch + 2, capacity)

    def slots(self, sequence, first, end):
        keys, page = torch.arange(first, end), self.shape[1]
        if self.table is not None:
            return self.table[sequence, keys // page], keys % page
        return torch.full_like(keys, sequence if self.batches is None else self.batches[sequence]), keys

    def caches(self, spans, groups, dim, dtype):
        """They hold NaN outside the spans, and the table's entries past a span's last page are wrong."""
        caches = [normal(*self.shape, groups, dim, dtype=dtype).fill_(torch.nan) for _ in range(2)]
        for sequence, (first, end) in enumerate(spans):
            for x in caches:
                x[self.slots(sequence, first, end)] = torch.randn(end - first, groups, dim).to(dtype)
        return caches

    def spoil_table(self, ends):
        for row, end in zip(() if self.table is None else self.table, ends):
            row[-(-end // self.shape[1]) :] = -1


@seeds(40, quick=[0])
def test_caches(machine, seed):
    draw, device = Draw(seed), machine.device
    (heads, groups), dim, dtype = draw.heads(), draw.choice([32, 64, 80]), draw.dtype()
    queries, capacity = draw.choice([1, 1, 3, 16, 70]), draw.choice([100, 333, 700])
    added = draw.choice([None, queries, queries, 2]) if seed else queries
    layout = Layout(draw, BATCH, capacity, draw.choice([None, None, None, 1, 7, 16, 256]))
    room = capacity - (added or 0)
    lengths = [draw.choice([0, room, draw.randint(0, room)]), draw.randint(0, room), draw.randint(1, room)]
    padded, (slopes, options) = draw.random() < 0.4, draw.options(BATCH, heads, device)
    starts, ends = [draw.randint(0, n) * padded for n in lengths], [n + (added or 0) for n in lengths]
    caches = layout.caches(zip(starts, lengths), groups, dim, dtype)
    layout.spoil_table(ends)
    q, new = normal(BATCH, queries, heads, dim, dtype=dtype), [None] * 2
    turned, expected, rotary, interleaved = q.clone(), [x.clone() for x in caches], [None] * 2, draw.random() < 0.5
    if added:
        new = [normal(BATCH, added, groups, dim, dtype=dtype) for _ in range(2)]
        if pairs := draw.choice([0, 8, dim // 2]) if seed else 8:
            angles = torch.rand(capacity + queries, pairs) * 7
            rotary = angles.cos().to(dtype), angles.sin().to(dtype)
        for b, length in enumerate(lengths):
            keys, advances = new[0][b], options["causal"] or options["window_size"] != (-1, -1)
            if pairs:
                keys = plain_rotary(keys, length + torch.arange(added), *rotary, interleaved)
                turned[b] = plain_rotary(q[b], length + torch.arange(queries) * advances, *rotary, interleaved)
            for x, rows in zip(expected, (keys, new[1][b])):
                x[layout.slots(b, length, ends[b])] = rows
    caches = [placed(x, device) for x in caches]

    def ours(*_):
        places = lengths, layout.batches, starts if padded else None, layout.table
        return flash_attn_with_kvcache(
            *(placed(x, device) for x in (q, *caches, *new, *rotary)),
            *(None if x is None else integers(x, device) for x in places),
            rotary_interleaved=interleaved,
            alibi_slopes=slopes,
            return_softmax_lse=True,
            **options,
        )

    def plain(q, k, v):
        slots = [layout.slots(b, starts[b], ends[b]) for b in range(BATCH)]
        each = (plain_sequence(q[b], k[at], v[at], slopes_of(slopes, b), **options) for b, at in enumerate(slots))
        return tuple(torch.stack(parts) for parts in zip(*each))

    assert all(x.is_contiguous() for x in check(device, ours, plain, turned, *expected))
    assert_close(caches[0].cpu(), expected[0], rtol=torch.finfo(dtype).eps)
    assert_equal(caches[1].cpu(), expected[1])


@seeds(15)
def test_packed_queries_on_pages(machine, seed):
    draw, device = Draw(seed), machine.device
    (heads, groups), dim, dtype = draw.heads(), draw.choice([32, 64]), draw.dtype()
    counts = draw.choice([[1, 150, 1, 0, 3], [1, 4, 2, 0, 4], [1, 1, 1, 1, 1], [70, 1, 64, 1, 130]])
    lengths, longest = [draw.choice([0, 2, 200, 333, 600]) for _ in counts], draw.choice([max(counts)] * 3 + [2])
    layout, (slopes, options) = Layout(draw, 5, 600, draw.choice([1, 5, 16, 64, 256])), draw.options(5, heads, device)
    caches = layout.caches([(0, n) for n in lengths], groups, dim, dtype)
    layout.spoil_table(lengths)
    cu_q, cu_k = ([0, *accumulate(x)] for x in (counts, lengths))

    def ours(q, k, v):
        packing = integers(cu_q, device), integers(cu_k, device), longest, 600
        others = {"alibi_slopes": slopes, "return_attn_probs": True, "block_table": integers(layout.table, device)}
        return flash_attn_varlen_func(q, k, v, *packing, **options, **others)[:2]

    def plain(q, k, v):
        spans = [(b, slice(*rows), layout.slots(b, 0, lengths[b])) for b, rows in enumerate(pairwise(cu_q))]
        each = [plain_sequence(q[rows], k[at], v[at], slopes_of(slopes, b), **options) for b, rows, at in spans]
        return torch.cat([out for out, _ in each]), torch.cat([lse for _, lse in each], 1)

    check(device, ours, plain, normal(cu_q[-1], heads, dim, dtype=dtype), *caches)


def test_pieces_are_sorted_by_their_keys_and_none_is_lost(machine):
    pieces = torch.cat([torch.randint(-1, 4, (5, 150)), torch.arange(150)[None]]).int()
    machine.run(paged._sort, pieces, by_keys := torch.zeros_like(pieces), 150)
    keys = torch.where(pieces[0] < pieces[1], (pieces[3] - pieces[2]).clamp(min=0), -1)
    assert_equal(by_keys, pieces[:, keys.argsort(stable=True)])


def _step(q, k_cache, v_cache, k, v, lengths):
    return flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths, causal=True)


@pytest.mark.sweep
@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_a_prompt_and_then_single_tokens_give_causal_attention(hardware, backend):
    step = torch.compile(_step, backend=backend, fullgraph=True) if backend else _step
    (q, k, v), caches = torch.randn(3, 2, 24, 2, 32, device=hardware.device), torch.zeros(2, 2, 30, 2, 32)
    caches = [x.to(hardware.device, copy=True) for x in caches]
    spans = pairwise([0, 20, 21, 22, 23, 24])
    out = torch.cat([step(q[:, a:b], *caches, k[:, a:b], v[:, a:b], a) for a, b in spans], 1)
    torch.testing.assert_close(out, torch.stack([plain_sequence(*one, causal=True)[0] for one in zip(q, k, v)]))
    assert_equal(caches[0][:, :24], k)


@pytest.mark.sweep
def test_autograd_notices_each_append_and_finds_no_gradient():
    q, caches, weight = torch.randn(2, 1, 2, 32), torch.zeros(2, 2, 30, 2, 32), torch.ones((), requires_grad=True)
    for _ in range(2):  # the second call is replayed
        saved = (caches[0] * weight).sum()
        _step(q, *caches, q, q, 3)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.backward()
    with pytest.raises(wg.Error, match="has no gradient"):
        _step(q * weight, *caches, q, q, 3).sum().backward()


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_append_under_autocast_follows_the_cache(dtype):
    (q, k, v), caches = torch.randn(3, 2, 1, 2, 32), torch.randn(2, 2, 30, 2, 32).to(dtype)
    v, copies = v.bfloat16(), caches.clone()
    with torch.autocast("cpu", torch.bfloat16):
        out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=numpy.int64(3), softmax_scale=torch.tensor(0.5))
    q, k, v = (x.to(dtype) for x in (q, k, v))
    assert_equal(out, flash_attn_with_kvcache(q, *copies, k, v, cache_seqlens=3, softmax_scale=0.5))
    assert_equal(caches, copies)


@pytest.mark.gpu
def test_a_captured_step_replays():
    q, k, v, caches = on_gpu(2, 1, 8, 128), *on_gpu(2, 2, 1, 2, 128), on_gpu(2, 2, 2048, 2, 128)
    lengths = integers([2000, 7], "cuda")
    assert_replays(lambda *x: _step(*x, lengths), q, *caches, k, v)


def _every_form(q, k, v, pages, offsets, table, slopes):
    options = {"causal": True, "window_size": (9, -1), "softcap": 3.0, "alibi_slopes": slopes}
    rows, longest = [x.flatten(0, 1) for x in (q, k, v)], q.shape[1]
    return (
        *flash_attn_func(q, k, v, return_attn_probs=True, **options),
        flash_attn_varlen_func(*rows, offsets, offsets, longest, longest, **options),
        flash_attn_varlen_func(rows[0], *pages, offsets, offsets, longest, longest, block_table=table, **options),
        *flash_attn_with_kvcache(q, k, v, cache_seqlens=offsets[1:] // 2, return_softmax_lse=True, **options),
    )


@pytest.mark.sweep
def test_tracers_see_what_eager_calls_give():
    compiled = torch.compile(_every_form, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (20, 27):
        inputs = *torch.randn(3, 2, length, 2, 32), torch.randn(2, 4, 16, 2, 32)
        inputs += integers([0, length, 2 * length]).clone(), integers([[3, 0], [1, 2]]).clone(), torch.rand(2)
        expected = _every_form(*inputs)
        torch.testing.assert_close(compiled(*inputs), expected, rtol=0, atol=0)
        described = _every_form(*(x.to("meta") for x in inputs))
        assert [(x.shape, x.stride()) for x in described] == [(x.shape, x.stride()) for x in expected]
