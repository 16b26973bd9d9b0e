"""Attention's masks and gradients on a GPU: large grids, memory, graphs and streams."""

from functools import partial

import pytest
import torch
from accuracy import assert_follows_its_stream, check, on_gpu
from attention_support import by_tiles, operands, plain_attention, upstream_for, with_gradients
from support import assert_equal, needs_driver

from benchmarks.case import peak_beyond_results
from wavegen.functional import BlockMask, attention

pytestmark = pytest.mark.gpu


@pytest.fixture
def masked():
    needs_driver()
    q, k, v = operands(1000, 1120, 128, batch=2, heads=8, kv_heads=2, make=on_gpu)
    return by_tiles(2, 2, 1000, 1120, side=200).cuda(), q, k, v, on_gpu(2, 2, 1000, 1120), *upstream_for(q, v)


def test_a_very_large_batch():
    q, k, v = operands(15, 15, 72, batch=28_800, heads=16, make=on_gpu)
    inputs = q, k, v, *upstream_for(q, v)
    results = with_gradients(attention)(*inputs[:3], None, *inputs[3:])
    for ours, part in zip(*(zip(*(x.split(1600) for x in tensors)) for tensors in (results, inputs))):
        check("cuda", lambda *_, ours=ours: ours, with_gradients(plain_attention), *part[:3], None, *part[3:])


def test_memory_grows_linearly_under_a_bias_per_key():
    def extra_bytes(length):
        q, k, v = operands(length, length, 128, heads=4, kv_heads=2, make=on_gpu)
        inputs = q, k, v, on_gpu(2, 1, length), *upstream_for(q, v)
        return peak_beyond_results(lambda: with_gradients(attention)(*inputs))

    assert 0 < extra_bytes(81920) <= 10.1 * extra_bytes(8192)


@pytest.mark.parametrize("summarised", [False, True])
def test_a_graph_sees_the_mask_change(masked, summarised):
    mask, q, *others = masked
    both_passes = partial(with_gradients(attention, BlockMask(mask) if summarised else mask), q, *others)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        both_passes()
    with torch.cuda.graph(graph, stream=stream):
        captured = both_passes()
    for _ in range(2):
        q.normal_()
        mask.logical_not_()
        graph.replay()
        for actual, expected in zip(captured, with_gradients(attention, mask)(q, *others), strict=True):
            assert_equal(actual, expected)


def test_a_side_stream(masked):
    mask, *inputs = masked

    def joined(mask):
        return torch.cat([x.flatten().float() for x in with_gradients(attention, mask)(*inputs)])

    assert_follows_its_stream(joined, mask)


def test_no_host_synchronisation(masked):
    mask, *inputs = masked
    expected = with_gradients(attention, mask)(*inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = with_gradients(attention, mask)(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, actual, expected))
