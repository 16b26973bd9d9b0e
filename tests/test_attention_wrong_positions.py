"""A wrong length, offset or page raises on the CPU, and gives NaN rows on a GPU. It touches no other memory."""

import pytest
import torch
from accuracy import placed, poisoned_allocations
from attention_support import BF16
from flash_support import integers
from support import SIMULATED, assert_equal, normal

import wavegen as wg
from wavegen.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from wavegen.functional import attention_decode, attention_varlen

LARGEST, LEAST = 2**31 - 1, -(2**31)


def on_each(*quick):
    names = [pytest.param(name, marks=() if name in quick else pytest.mark.sweep) for name in ("cpu", *SIMULATED)]
    return pytest.mark.parametrize("machine", [*names, pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


def assert_spoils(machine, call, right, change, message, rows):
    """`call` gives tensors by row. With the change, just these rows of each are NaN, or the call raises."""

    def called(positions):
        with poisoned_allocations():
            return [x.cpu() for x in call(**{name: integers(x, machine.device) for name, x in positions.items()})]

    expected = called(right)  # so that the CPU's next call is a replay
    assert not any(x.isnan().any() for x in expected)
    if machine.name == "cpu":
        with pytest.raises(wg.Error, match=message):
            called(right | change)
        return
    for actual, x in zip(called(right | change), expected):
        x[rows] = torch.nan
        assert_equal(actual, x, f"{change}")


TABLE = [[0, 1, -1], [4, 3, 2]]


@on_each("cpu", "sm_90a")
def test_lengths_and_pages_in_decoding(machine):
    shapes = (2, 4, 1, 64), (5, 2, 16, 64), (5, 2, 16, 64)
    inputs = [placed(normal(*shape, dtype=BF16), machine.device) for shape in shapes]
    for change, message, row in [
        *(
            ({"lengths": [20, n]}, rf"lengths\[1\] is {n}, but must be from 0 to 48", 1)
            for n in (49, -1, LARGEST, LEAST)
        ),
        ({"lengths": [33, 48]}, r"block_table\[0, 2\] is -1", 0),
        *(
            ({"block_table": [TABLE[0], [4, n, 2]]}, rf"block_table\[1, 1\] is {n}, but", 1)
            for n in (5, LARGEST, LEAST)
        ),
    ]:
        right = {"lengths": [20, 48], "block_table": TABLE}
        assert_spoils(machine, lambda **x: [attention_decode(*inputs, **x)], right, change, message, row)


@on_each()
@pytest.mark.parametrize("queries", [1, 20])
def test_a_page_counts_in_any_part_but_not_before_the_window(machine, queries):
    shapes = (1, queries, 2, 32), (5, 256, 1, 32), (5, 256, 1, 32)
    inputs = [placed(normal(*shape, dtype=BF16), machine.device) for shape in shapes]
    inputs[1][1, :100] = inputs[2][1, :100] = torch.nan

    def call(**positions):
        return flash_attn_with_kvcache(*inputs, window_size=(900 - queries, 0), return_softmax_lse=True, **positions)

    right = {"cache_seqlens": [1256], "block_table": [[-1, 1, 2, 3, 4]]}
    for entry in (1, 4):
        table = [[5 if place == entry else page for place, page in enumerate(right["block_table"][0])]]
        assert_spoils(machine, call, right, {"block_table": table}, rf"block_table\[0, {entry}\] is 5", 0)


@on_each()
@pytest.mark.parametrize("paged", [False, True])
def test_a_wrong_sequence_appends_nothing(machine, paged):
    q, k, v = (placed(normal(2, 2, 2, 32, dtype=BF16), machine.device) for _ in range(3))
    caches, turns = normal(2, 5, 16 if paged else 48, 2, 32, dtype=BF16), torch.rand(2, 47, 8, device=machine.device)
    right = {"cache_seqlens": [20, 31], "cache_leftpad": [0, 3]}
    right |= {"block_table": TABLE} if paged else {"cache_batch_idx": [0, 4]}
    changes = [
        *(({"cache_seqlens": [20, n]}, rf"cache_seqlens\[1\] is {n}, but .* 46, .* 2 new") for n in (47, -1, LARGEST)),
        ({"cache_seqlens": [20, 46]}, "rotary_cos has no row"),
        *(({"cache_leftpad": [0, n]}, rf"cache_leftpad\[1\] is {n}, but must be from 0 to 33") for n in (34, -1)),
        ({"block_table": [TABLE[0], [4, 3, 5]]}, r"block_table\[1, 2\] is 5")
        if paged
        else ({"cache_batch_idx": [0, -1]}, r"cache_batch_idx\[1\] is -1"),
    ]

    def call(**positions):
        used.append(caches.to(machine.device, copy=True))
        return flash_attn_with_kvcache(q, *used[-1], k, v, *turns, return_softmax_lse=True, **positions)

    for change, message in changes:
        used = []
        assert_spoils(machine, call, right, change, message, 1)
        expected = caches.clone()
        expected[:, :2] = caches[:, :2] if machine.name == "cpu" else used[0][:, :2]  # the other sequence's
        assert_equal(used[1].cpu(), expected, f"{change}")
        assert not torch.equal(used[0].cpu(), expected)


def _packed_call(device):
    q, k, v, d_out = (placed(normal(142, 2, 32, dtype=BF16), device) for _ in range(4))

    def call(cu_seqlens_q, cu_seqlens_k):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out, lse = attention_varlen(*leaves, cu_seqlens_q, cu_seqlens_k, 100, 100, causal=True, return_lse=True)
        return out.detach(), lse.detach().T, *torch.autograd.grad(out, leaves, d_out)

    return call


@on_each()
def test_offsets(machine):
    call, offsets = _packed_call(machine.device), [0, 30, 90, 142]
    right = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    for name in right:
        for wrong, message, rows in [
            ([0, 30, 90, 143], r"\[3\] is 143, but must be from 0 to the 142 rows", slice(90, None)),
            ([LEAST, 30, 90, 142], r"\[0\] is -2147483648", slice(30)),
        ]:
            assert_spoils(machine, call, right, {name: wrong}, name + message, rows)
    descending = {"cu_seqlens_k": [0, 30, 90, 89]}
    assert_spoils(machine, lambda **x: call(**x)[:3], right, descending, "must not descend", slice(90, None))


@pytest.mark.parametrize(
    "machine",
    [pytest.param("sm_90a", marks=pytest.mark.sweep), pytest.param("gpu", marks=pytest.mark.gpu)],
    indirect=True,
)
def test_rows_between_offsets_that_descend(machine):
    call = _packed_call(machine.device)
    wrong = [[LEAST, 90, 30, 30, LARGEST, 100], [60, -5, LARGEST, 10, 10**6, LEAST], [0, 10, 50, 30, 80, 142]]
    for sides in (wrong[:2], wrong[1::-1], [wrong[2]] * 2):
        results = call(*(integers(x, machine.device) for x in sides))
        assert all(x[30:50].isnan().all() for x in results)
    with poisoned_allocations():
        out = call(*[integers(wrong[2], machine.device)] * 2)[0]
    assert out[:30].isfinite().all() and out[50:].isfinite().all()


@on_each()
def test_packed_queries_on_pages(machine):
    shapes = (42, 2, 32), (5, 16, 1, 32), (5, 16, 1, 32)
    inputs = [placed(normal(*shape, dtype=BF16), machine.device) for shape in shapes]

    def call(**positions):
        return [flash_attn_varlen_func(*inputs, max_seqlen_q=41, max_seqlen_k=48, causal=True, **positions)]

    right = {"cu_seqlens_q": [0, 1, 42], "cu_seqlens_k": [0, 20, 68], "block_table": TABLE}
    for change, message, rows in [
        ({"cu_seqlens_k": [0, 20, 69]}, r"cu_seqlens_k.diff\(\)\[1\] is 49", slice(1, None)),
        ({"cu_seqlens_k": [21, 20, 68]}, "must not descend", 0),
        ({"cu_seqlens_q": [0, 1, 43]}, r"cu_seqlens_q\[2\] is 43", slice(1, None)),
        ({"cu_seqlens_q": [-1, 1, 42]}, r"cu_seqlens_q\[0\] is -1", 0),
        ({"block_table": [[0, 5, 0], TABLE[1]]}, r"block_table\[0, 1\] is 5", 0),
        ({"block_table": [TABLE[0], [4, 3, -1]]}, r"block_table\[1, 2\] is -1", slice(1, None)),
    ]:
        assert_spoils(machine, call, right, change, message, rows)
