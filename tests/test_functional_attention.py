from functools import partial

import pytest
import torch
from accuracy import assert_follows_its_stream, assert_repeats, assert_replays, check, on_gpu, placed
from attention_support import BF16, operands, plain_attention
from support import assert_equal, normal

from benchmarks.case import peak_beyond_results
from wavegen.functional import attention

pytestmark = pytest.mark.thinned


def check_attention(device, q, k, v, **options):
    return check(device, attention, plain_attention, q, k, v, **options)


@pytest.mark.parametrize("depth", [32, 40, 64, 72, 80, 96, 128, 192, 256])
def test_head_dims(machine, depth):
    check_attention(machine.device, *operands(113, 203, depth), causal=depth % 16 == 0)


@pytest.mark.parametrize("depth, width", [(192, 128), (24, 72), (17, 3)])
def test_values_of_another_dim(machine, depth, width):
    check_attention(machine.device, *operands(70, 150, depth, width, dtype=torch.float16))


def test_f32_is_for_the_cpu():
    check_attention("cpu", *operands(113, 203, 40, 72, heads=2, dtype=torch.float32), causal=True, return_lse=True)


@pytest.mark.sweep
@pytest.mark.parametrize("causal", [False, True])
def test_lengths(machine, causal):
    long = [(130, 1023)] if machine.simulated else [(1023, 1023), (1024, 1024)]
    for queries, keys in [(1, 1), (1, 300), (128, 128), (129, 257), *long]:
        check_attention(machine.device, *operands(queries, keys), causal=causal)


def test_rows_with_no_key_give_zeros(machine):
    for queries, keys in [(300, 70), (70, 0)]:
        out, lse = check_attention(machine.device, *operands(queries, keys), causal=True, return_lse=True)
        assert_equal(out[:, :, : queries - keys], out.new_zeros(()))
        assert lse[:, :, : queries - keys].isneginf().all()


def test_empty(machine):
    for sizes in [{"queries": 0}, {"batch": 0}, {"heads": 0}, {"keys": 0}, {"depth": 0, "width": 8}, {"depth": 0}]:
        inputs = operands(**{"queries": 5, "keys": 7} | sizes, make=torch.randn)
        check_attention(machine.device, *inputs)


@pytest.mark.parametrize("heads, kv_heads", [(6, 2), (3, 1)])
def test_grouped_heads(machine, heads, kv_heads):
    inputs = operands(70, 90, batch=2, heads=heads, kv_heads=kv_heads)
    check_attention(machine.device, *inputs, causal=True, return_lse=True)


def test_views(machine):
    q, k, v = normal(2, 70, 3, 2, 64, dtype=BF16).permute(2, 0, 3, 1, 4)  # of one [batch, length, 3, heads, dim]
    check_attention(machine.device, q, k, v, causal=True)
    odd, columns = normal(2, 1, 70, 65, dtype=BF16)[..., 1:], normal(2, 1, 64, 72, dtype=BF16).mT
    check_attention(machine.device, odd, columns, normal(1, 1, 72, 64, dtype=BF16).expand(2, -1, -1, -1))


def test_windows(machine):
    for queries, keys, window in [
        (130, 140, (0, 0)),
        (260, 400, (130, 17)),
        (400, 140, (5, 150)),
        (70, 70, (2**40, 3)),
    ]:
        check_attention(machine.device, *operands(queries, keys), window=window, return_lse=True)
    check_attention(machine.device, *operands(130, 400), window=(100, 50), causal=True, return_lse=True)
    for window in [(20, None), (None, 20), (None, None)]:
        check_attention(machine.device, *operands(140, 300), window=window)


def test_softcap(machine):
    q, k, v = operands(113, 203)
    for softcap, scale in [(30.0, None), (1.5, 0.5), (2, -0.5), (1e7, None)]:
        check_attention(machine.device, q, k, v, softcap=softcap, scale=scale, causal=True, return_lse=True)


def test_any_scale(machine):
    q, k, v = operands(113, 203)
    for scale in (0, 0.0, -0.3, 1, 1e-30, 40.0, 1e5, 1e7):
        check_attention(machine.device, q, k, v, scale=scale, causal=True, return_lse=True)


def test_nan_and_infinity_in_dropped_keys_stay_out(machine):
    q, k, v = (placed(x, machine.device) for x in operands(200, 200))
    clean = attention(q, k, v, causal=True)
    k[:, :, 150], k[:, :, 151], k[:, :, 199] = torch.nan, torch.inf, -torch.inf
    out = attention(q, k, v, causal=True)
    assert_equal(out[:, :, :150], clean[:, :, :150])
    assert out[:, :, 150:].isnan().all()


def test_a_row_of_minus_infinite_scores_gives_zeros(machine):
    q, k, v = (placed(x, machine.device) for x in operands(113, 203))
    q[0, 0, 5, 0], k[..., 0] = -torch.inf, 1
    out, lse = attention(q, k, v, causal=True, return_lse=True)
    assert not out[0, 0, 5].any() and lse[0, 0, 5].isneginf()
    assert out.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("depth", [64, 128, 256])
def test_many_tiles_for_each_multiprocessor(depth, causal):
    for batch, heads, queries, keys in [(6, 16, 1024, 1024), (1, 8, 4100, 5001), (5, 20, 900, 300)]:
        inputs = operands(queries, keys, depth, batch=batch, heads=heads, kv_heads=heads // 4, make=on_gpu)
        check_attention("cuda", *inputs, causal=causal)
        assert_repeats(partial(attention, *inputs, causal=causal))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"window": (300, 40)}, {"causal": True, "softcap": 5.0}], ids=str)
def test_large_with_options(options):
    inputs = operands(3000, 2500, 128, batch=2, heads=12, kv_heads=4, dtype=torch.float16, make=on_gpu)
    check_attention("cuda", *inputs, return_lse=True, **options)
    assert_repeats(partial(attention, *inputs, **options))


@pytest.mark.gpu
def test_no_memory_beyond_the_results():
    q, k, v = (x.transpose(1, 2) for x in on_gpu(3, 2, 2048, 8, 128))
    attention(q, k, v, causal=True, return_lse=True)  # IREE's launcher allocates its argument block once
    assert peak_beyond_results(lambda: attention(q, k, v, causal=True, return_lse=True)) == 0


@pytest.mark.gpu
def test_graphs_and_streams():
    inputs = operands(1000, 1111, 128, batch=2, heads=16, make=on_gpu)
    assert_replays(partial(attention, causal=True), *inputs)
    assert_follows_its_stream(partial(attention, causal=True), *inputs)
