"""The 2:4 format, sparse_matmul and SparseLinear."""

import io
from contextlib import nullcontext

import pytest
import torch
from accuracy import assert_repeats, assert_replays, check, on_gpu, placed, poisoned_allocations
from support import assert_equal, normal, whole_numbers
from two_of_four import F8, SPARSE_DTYPES, random_sparse, sums_of

import wavegen as wg
from wavegen.functional import SparseMatrix, compress_2_4, prune_2_4, sparse_matmul
from wavegen.nn import SparseLinear

BF16 = torch.bfloat16


def refused_on_amd(machine):
    return pytest.raises(wg.Error, match="does not run on gfx942") if machine.name == "gfx942" else nullcontext()


@pytest.mark.parametrize("dtype", [*SPARSE_DTYPES, torch.float32], ids=str)
def test_pruning_keeps_the_two_largest_and_the_leftmost_of_equals(hardware, dtype):
    a = whole_numbers(24, 7, dtype=dtype).T
    expected = a.double().reshape(-1, 4).clone()
    for group in expected:
        group[sorted(range(4), key=lambda place: -abs(group[place]))[2:]] = 0
    pruned = prune_2_4(placed(a, hardware.device))
    assert pruned.dtype == dtype and pruned.is_contiguous()
    assert_equal(pruned.cpu(), expected.view(7, 24))


def test_pruning_extremes():
    assert prune_2_4(torch.tensor([[127, 5, -128, 126]], dtype=torch.int8)).tolist() == [[127, 0, -128, 0]]
    a = torch.tensor([[torch.inf, -torch.inf, 1, torch.nan]])
    assert_equal(prune_2_4(a), [[torch.inf, 0, 0, torch.nan]])


def test_the_format_by_example():
    """Groups with two, one and no non-zeros, and then padding."""
    a = torch.tensor([[0, 1, 0, 2, 3, 0, 4, 0, 0, 0, 0, 5, 6, 0, 0, 0, 0, 0, 0, 0]], dtype=torch.int8)
    sparse = compress_2_4(a)
    assert sparse.values.tolist() == [[1, 2, 3, 4, 0, 5, 6, 0, 0, 0]]
    assert sparse.metadata.tolist() == [[0x44444C8D]] and sparse.shape == (1, 20)


@pytest.mark.parametrize("dtype", SPARSE_DTYPES, ids=str)
def test_to_dense_and_back(hardware, dtype):
    for m, k in ((5, 76), (1, 4), (0, 8), (3, 0)):
        values, metadata, dense = (placed(x, hardware.device) for x in random_sparse(m, k, dtype))
        restored = SparseMatrix(values, metadata).to_dense()
        assert restored.dtype == dtype
        assert_equal(restored, dense)
        assert_equal(compress_2_4(restored.T.contiguous().T).to_dense(), dense)


def test_the_first_crowded_group_is_named():
    a = torch.zeros(6, 16, dtype=BF16)
    a[4, :4], a[2, 9:12], a[2, 12:] = 1, torch.nan, 1
    with pytest.raises(wg.Error, match="row 2 has 3 non-zeros in the four columns from column 8"):
        compress_2_4(a)


def test_bad_input():
    (values, metadata, _), b = random_sparse(4, 40, BF16), torch.ones(40, 3, dtype=BF16)
    a, descending = SparseMatrix(values, metadata), metadata.clone()
    descending[3, 1] = 0x44444464
    for call, message in (
        (lambda: prune_2_4(torch.ones(4, 6)), r"multiple of 4, but its shape is \(4, 6\)"),
        (lambda: compress_2_4(torch.zeros(8, dtype=BF16)), "a must be a matrix"),
        (lambda: compress_2_4(torch.zeros(4, 4)), "a is torch.float32"),
        (lambda: SparseMatrix(values, metadata[:, :1]), r"metadata must be torch.int32 of shape \(4, 2\)"),
        (lambda: SparseMatrix(values, metadata.short()), "metadata is torch.int16"),
        (lambda: SparseMatrix(values[:, 1:], metadata), "an even number of columns"),
        (lambda: SparseMatrix(values, descending), "illegal code 0x6 for row 3, column 36"),
        (lambda: SparseMatrix(values, torch.zeros_like(metadata)), "illegal code 0x0 for row 0, column 0"),
        (lambda: sparse_matmul(a.to_dense(), b), "a must be a SparseMatrix"),
        (lambda: sparse_matmul(a, b.T), r"cannot multiply a of shape \(4, 40\) by b of shape \(3, 40\)"),
        (lambda: sparse_matmul(a, b.half()), "b is torch.float16, but a is torch.bfloat16"),
        (lambda: sparse_matmul(a, b, out_dtype=F8), "out_dtype is"),
        (lambda: SparseLinear(6, 4), "a multiple of 4"),
        (lambda: SparseLinear.from_dense(torch.nn.Linear(8, 4), prune=True), "cast the layer first"),
        (lambda: SparseLinear.from_dense(torch.nn.Linear(8, 4).half()), "row 0 has 4 non-zeros"),
        (lambda: SparseLinear(8, 4)(b), "the last dim of x must have 8"),
        (lambda: SparseLinear(12, 4)(torch.ones(12, dtype=BF16, requires_grad=True)), "has no gradient"),
    ):
        with pytest.raises(wg.Error, match=message):
            call()


@pytest.mark.parametrize(("dtype", "m", "n", "k"), [(BF16, 1, 1, 4), (torch.int8, 67, 35, 100), (F8, 20, 5, 64)])
def test_sparse_matmul(machine, dtype, m, n, k):
    dense, b = random_sparse(m, k, dtype)[2], whole_numbers(k, n, dtype=dtype)
    a = compress_2_4(dense.to(machine.device, dtype))
    with refused_on_amd(machine), poisoned_allocations():
        c = sparse_matmul(a, placed(b, machine.device))
        assert c.dtype == (dtype if dtype == BF16 else sums_of(dtype))
        assert_equal(c.cpu(), dense @ b.double())


def test_empty_products(hardware):
    for m, n, k in ((0, 3, 8), (3, 0, 8), (3, 3, 0)):
        a, b = (torch.zeros(shape, dtype=BF16, device=hardware.device) for shape in ((m, k), (k, n)))
        with poisoned_allocations():
            assert torch.equal(sparse_matmul(compress_2_4(a), b), a.new_zeros(m, n))


@pytest.mark.parametrize("bias", [False, True])
def test_linear(machine, bias):
    dense = torch.nn.Linear(96, 72, bias, dtype=BF16, device=machine.device).requires_grad_(False)
    layer, weight = SparseLinear.from_dense(dense, prune=True), prune_2_4(dense.weight)

    def reference(x):
        return torch.nn.functional.linear(x, weight.to(x.dtype), dense.bias.to(x.dtype) if bias else None)

    with refused_on_amd(machine):
        check(machine.device, layer, reference, normal(2, 20, 96, dtype=BF16))


def pruned_model():
    return torch.nn.Sequential(SparseLinear.from_dense(torch.nn.Linear(40, 7, dtype=BF16), prune=True))


@pytest.mark.parametrize("on_meta", [False, True])
def test_the_state_survives_a_file(hardware, on_meta):
    model, file = pruned_model().to(hardware.device), io.BytesIO()
    torch.save(model.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert {key: (tuple(x.shape), x.dtype) for key, x in state.items()} == {
        "0.version": ((), torch.int64),
        "0.values": ((7, 20), BF16),
        "0.metadata": ((7, 2), torch.int32),
        "0.bias": ((7,), BF16),
    }
    assert state["0.version"] == 1 and all(x.is_contiguous() for x in state.values())
    fresh = torch.nn.Sequential(SparseLinear(40, 7, device="meta" if on_meta else hardware.device))
    fresh.load_state_dict(state, assign=on_meta)
    x = placed(normal(3, 40, dtype=BF16), hardware.device)
    assert torch.equal(fresh(x), model(x))


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("version", lambda x: x + 1, r"0.version is tensor\(2\), but this wavegen reads only version 1"),
        ("version", None, "0.version is None"),
        ("metadata", None, "the state lacks 0.metadata"),
        ("metadata", lambda x: x | 0xF0, "0.metadata: metadata has the illegal code 0xf for row 0, column 4"),
        ("metadata", lambda x: x.long(), "metadata is torch.int64"),
        ("metadata", lambda x: x.T, r"must be torch.int32 of shape \(7, 2\)"),
        ("values", lambda x: x[:, :18], r"a weight of shape \(7, 36\), but the layer's is \(7, 40\)"),
        ("bias", lambda x: x[1:], r"0.bias has shape \(6,\)"),
    ],
)
def test_a_bad_state_changes_nothing(key, change, message):
    model, state = pruned_model(), pruned_model().state_dict()
    before, old = {name: x.clone() for name, x in model.state_dict().items()}, state.pop(f"0.{key}")
    with pytest.raises(wg.Error, match=message):
        model.load_state_dict(state | ({f"0.{key}": change(old)} if change else {}))
    assert all(torch.equal(x, before[name]) for name, x in model.state_dict().items())


def test_values_and_metadata_travel_together():
    def new():
        return SparseLinear.from_dense(torch.nn.Linear(36, 10, dtype=torch.bfloat16), prune=True)

    source, first, x = new(), new(), normal(3, 36, dtype=torch.bfloat16)
    state, expected, before = source.state_dict(), source(x), first(x)
    assert_equal(torch.func.functional_call(first, state, x), expected)

    sharing, exported = new(), torch.export.export(new(), (x,)).module()
    sharing.values, sharing.metadata = first.values, first.metadata
    with torch.inference_mode():
        frozen = new()
    exported.load_state_dict(state, strict=False)
    for layer in (sharing, frozen):
        layer.load_state_dict(state, assign=True)
    for layer in (sharing, frozen, exported):
        assert_equal(layer(x), expected)
    assert_equal(first(x), before)
    assert sharing.metadata.stride() == first.to("meta").metadata.stride() == (1, 12)


def test_an_absent_state_is_reported_as_torch_does():
    missing = pruned_model().load_state_dict({}, strict=False).missing_keys
    assert sorted(missing) == ["0.bias", "0.metadata", "0.values", "0.version"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", SPARSE_DTYPES, ids=str)
@pytest.mark.parametrize(("m", "n"), [(4099, 4112), (2816, 2304)])
def test_large_products(dtype, m, n):
    dense = prune_2_4(torch.randint(-1, 2, (m, 2080), device="cuda").to(dtype))
    a, b = compress_2_4(dense), torch.randint(-1, 2, (2080, n), device="cuda").to(dtype)
    assert_equal(sparse_matmul(a, b, out_dtype=sums_of(dtype)), dense.double() @ b.double())
    assert_repeats(lambda: sparse_matmul(a, b))


@pytest.mark.gpu
def test_linear_in_a_cuda_graph():
    layer = SparseLinear.from_dense(torch.nn.Linear(1024, 4096, device="cuda", dtype=BF16), prune=True)
    assert_replays(layer, on_gpu(2000, 1024))
