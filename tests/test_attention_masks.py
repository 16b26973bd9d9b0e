"""Masks and biases at their extremes, and what a skipped tile costs."""

import pytest
import torch
from accuracy import check, placed
from attention_support import BF16, by_documents, by_tiles, check_gradients, on, operands, plain_attention, spread
from support import SIMULATED, assert_equal, normal

import wavegen as wg
from wavegen.functional import attention, prepare_dynamic_mask

pytestmark = pytest.mark.thinned

QUERIES, KEYS = 70, 144


def inputs(dtype=BF16):
    return operands(QUERIES, KEYS, 32, dtype=dtype)


def full(value, dtype):
    return torch.full((QUERIES, KEYS), value, dtype=dtype)


@pytest.mark.sweep
@on("cpu", "sm_90a")
def test_only_the_top_left_is_kept(machine):
    mask = torch.zeros(8, 8, dtype=torch.bool)
    mask[:4, :4] = True
    out, lse, *gradients = check_gradients(machine.device, *operands(8, 8, 32), mask)
    assert lse[:, :, 4:].isneginf().all() and not any(x[:, :, 4:].any() for x in (out, *gradients))


@pytest.mark.sweep
def test_nothing_one_corner_and_everything(machine):
    (q, k, v), mask, bias = inputs(), full(False, torch.bool), full(0, BF16)
    out, lse, *gradients = check_gradients(machine.device, q, k, v, mask, bias)
    assert lse.isneginf().all() and not any(x.any() for x in (out, *gradients))
    mask[-1, -1] = True
    out, *_ = check_gradients(machine.device, q, k, v, mask, bias)
    assert_equal(out[:, :, -1].cpu(), v[:, :, -1])
    assert not out[:, :, :-1].any()
    out, *_ = check_gradients(machine.device, q, k, v, mask.fill_(True), bias)
    assert_equal(out, attention(*(placed(x, machine.device) for x in (q, k, v, None, bias))))


def test_rows_of_minus_infinity_and_of_the_least_number(machine):
    bias, least = torch.randn(QUERIES, KEYS, dtype=BF16), torch.finfo(BF16).min
    bias[3], bias[4], bias[5, :130], bias[6, 5:], bias[7, :130], bias[7, 130:] = (
        -torch.inf,
        least,
        least,
        least,
        -torch.inf,
        least,
    )
    mask = torch.rand(QUERIES, KEYS) < 0.9
    out, lse, d_q, _, _, d_bias = check_gradients(machine.device, *inputs(), mask, bias)
    assert lse[0, 0, 3].isneginf() and not (out[0, 0, 3].any() or d_q[0, 0, 3].any() or d_bias[3].any())
    assert lse[0, 0, 4] == least and not d_bias.cpu()[~mask].any()


@pytest.mark.sweep
@spread("dtypes", [(BF16, torch.float32), (torch.float16, torch.float16)], ["sm_90a", "cpu"])
def test_the_least_number_of_other_dtypes(machine, dtypes):
    """Per key, so that the first causal rows see nothing else."""
    bias = torch.randn(KEYS, dtype=dtypes[1])
    bias[:80] = torch.finfo(bias.dtype).min
    check_gradients(machine.device, *inputs(dtypes[0]), bias=bias, causal=True)


def test_nan_and_infinity_at_dropped_positions_stay_out(machine):
    (q, k, v), mask, bias = inputs(), by_tiles(QUERIES, KEYS, side=16), torch.randn(QUERIES, KEYS, dtype=BF16)
    mask[:, [5, 77, 143]] = False

    def results():
        return attention(*(placed(x, machine.device) for x in (q, k, v, mask, bias)), return_lse=True)

    clean = results()
    for key, value in [(5, torch.nan), (77, torch.inf), (143, -torch.inf)]:
        k[:, :, key] = value
        bias.masked_fill_(~mask, value)
        for actual, expected in zip(results(), clean):
            assert_equal(actual, expected)


@on("cpu", "sm_90a")
def test_rows_that_are_not_aligned(machine):
    keys = 255 if machine.simulated else 4095
    mask, bias = by_tiles(QUERIES, keys), torch.randn(QUERIES, keys, dtype=BF16)
    check_gradients(machine.device, *operands(QUERIES, keys, 32), mask, bias)


@pytest.mark.sweep
@on("cpu")
def test_documents_and_a_dynamic_mask(machine):
    q, k, v = operands(304, 304, 32, batch=2, heads=4, kv_heads=2)
    documents, importance = by_documents(304), normal(2, 2, 304, dtype=BF16)
    check_gradients(machine.device, q, k, v, documents, causal=True)
    check_gradients(machine.device, q, k, v, *prepare_dynamic_mask(importance, 40, documents.tril()))


def test_a_mask_without_gradients(hardware):
    mask = by_tiles(QUERIES, KEYS, side=16).to(hardware.device)
    with torch.inference_mode():
        check(hardware.device, attention, plain_attention, *inputs(), mask=mask.clone())


@pytest.mark.parametrize("target", SIMULATED)
def test_skipped_tiles_cost_no_mma_and_no_load(target):
    def costs(queries, keys, live=0):
        """MMAs and loads, forward and backward, with that many of the first keys live."""
        mask = (torch.rand(queries, keys) < 0.9) & (torch.arange(keys) < live)
        tensors = *operands(queries, keys, 32), torch.randn(queries, keys, dtype=BF16)
        q, k, v, bias = (x.detach().requires_grad_() for x in tensors)
        with wg.simulate(target) as forward:
            out = attention(q, k, v, mask, bias)
        with wg.simulate(target) as backward:
            out.backward(torch.randn_like(out))
        kinds = ("Wgmma", "MmaSync", "Mfma"), ("load", "TmaLoad", "CopyAsync")
        return torch.tensor([[sum(run.counts[op] for op in ops) for run in (forward, backward)] for ops in kinds])

    none, half, whole = (costs(128, 256, live) for live in (0, 128, 256))
    # The backward pass starts with one product for each row, of the output and its gradient.
    assert none[0, 0] == 0 and (half[0] > none[0]).all() and torch.equal(2 * (half - none)[0], (whole - none)[0])
    assert (none[1] < half[1]).all() and (half[1] < whole[1]).all()
    # A workgroup loads what it owns in any case. That grows with each length, but only tiles grow with their product.
    assert torch.equal(costs(256, 256) - none, costs(256, 128) - costs(128, 128))
