"""wg.sparse_mma and the dims that it is written in. Inputs are small whole numbers, so every result is exact."""

import pytest
import torch
from support import assert_equal, blank, meta, refused, whole_numbers
from two_of_four import F8, SPARSE_DTYPES, random_sparse, sums_of

import wavegen as wg
from wavegen.kernels import sparse_gemm
from wavegen.runtime.launching.devices import target_for

B, M, N, K, L = wg.dims("B M N K L")
BF16 = torch.bfloat16
Values, Metadata = wg.Memory[M, K / 2], wg.Memory[M, K / 32]


@pytest.fixture
def machine(machine):
    if machine.name == "gfx942":
        pytest.skip("it refuses wg.sparse_mma")
    return machine


def tiled(rows=64, columns=32, depth=64, **options):
    return sparse_gemm.configure(grid={M: rows, N: columns}, loop={K: depth}, **options)


def check_gemm(machine, kernel, m, n, k, dtype=BF16, restride=lambda *tensors: tensors):
    (values, metadata, dense), b = random_sparse(m, k, dtype), whole_numbers(n, k, dtype=dtype)
    values, metadata, b, c = restride(values, metadata, b, blank(m, n, dtype=sums_of(dtype)))
    machine.run(kernel, values, metadata, b, c)
    assert_equal(c, dense @ b.double().T, f"{m}x{n}x{k}")


def compiled(kernel, dtype, target, k=192):
    values, b = meta(128, k // 2, dtype=dtype), meta(128, k, dtype=dtype)
    return kernel.compile(values, meta(k // 32, 128, dtype=torch.int32).T, b, meta(128, 128), target=target)


@pytest.mark.parametrize("dtype", SPARSE_DTYPES, ids=str)
def test_dtypes_with_a_tail_along_every_dim(machine, dtype):
    check_gemm(machine, tiled(), 72, 40, 160, dtype)


def test_any_number_of_steps(machine):
    for k in (0, 4, 64, 100, 128, 192, 256):
        check_gemm(machine, tiled(stages=3), 64, 16, k)


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("dtype", "tiles"),
    [
        (BF16, (64, 16, 32)),
        (BF16, (128, 48, 96)),
        (BF16, (48, 16, 32)),
        (torch.int8, (16, 16, 192)),
        (torch.int8, (256, 16, 128)),
        (F8, (32, 16, 64)),
    ],
    ids=str,
)
def test_tiles(machine, dtype, tiles):
    check_gemm(machine, tiled(*tiles), tiles[0] + 4, 24, 224, dtype)


@pytest.mark.parametrize("dtype", [BF16, torch.int8], ids=str)
def test_every_tensor_stored_the_other_way(machine, dtype):
    def restride(values, metadata, b, c):
        return values.T.contiguous().T, metadata.contiguous(), b.T.contiguous().T, blank(*c.T.shape, dtype=c.dtype).T

    check_gemm(machine, tiled(depth=128), 80, 32, 256, dtype, restride)


@pytest.mark.parametrize("options", [{"cluster": 2}, {"splits": 2}, {"producer": False}, {"pipeline": False}], ids=str)
def test_hopper_schedules(machine, options):
    if machine.name != "sm_90a" and not (machine.name == "gpu" and target_for(torch.device("cuda")).name == "sm_90a"):
        pytest.skip("these are sm_90a's")
    check_gemm(machine, tiled(128, 16, 64, **options), 132, 40, 192)


def test_a_tail_of_half_an_atom_counts(machine):
    values, b, c = torch.ones(64, 24).half(), torch.ones(64, 48).half(), blank(64, 64)
    machine.run(tiled(64, 64, 32), values, torch.full((64, 2), 0x44444444, dtype=torch.int32), b, c)
    assert_equal(c, 24)


def test_int8_is_exact_past_f32(machine):
    values, metadata, _ = random_sparse(16, 2112, torch.int8)
    b, c = torch.full((16, 2112), -127, dtype=torch.int8), blank(16, 16, dtype=torch.int32)
    values.fill_(-127)[:, 0] = 2
    machine.run(tiled(16, 16, 256), values, metadata, b, c)
    assert_equal(c, 1055 * 127 * 127 - 254)


def test_computed_operands_accumulators_and_epilogues(machine):
    @wg.kernel(grid={B: 1, M: 64, N: 32}, loop={K: 64})
    def kernel(values: Values, metadata: Metadata, b: wg.Memory[B, N, K], c: wg.Memory[B, M]):
        @wg.iterate(K, init=(1.0, 0.0), where=lambda: wg.index(K) % 3 > 0)
        def state(scaled, added):
            kept, words, right = wg.read(values), wg.read(metadata), wg.read(b)
            scaled = wg.sparse_mma(kept * 2, words, right, wg.maximum(scaled, -1e6))
            return scaled, added + wg.sparse_mma(kept, words, -right)

        wg.atomic_add(wg.sum(wg.maximum(state[0], state[1]), dim=N), c)

    (values, metadata, dense), b, c = random_sparse(64, 96, BF16), whole_numbers(2, 20, 96, dtype=BF16), blank(2, 64)
    machine.run(kernel, values, metadata, b, c.zero_())
    product = dense @ (b.double() * (torch.arange(96) % 3 > 0)).mT
    assert_equal(c, torch.maximum(1 + 2 * product, -product).sum(-1))


def test_a_whole_k_and_a_result_that_feeds_a_dense_mma(machine):
    @wg.kernel(grid={M: 64}, loop={N: 32})
    def kernel(values: Values, metadata: Metadata, b: wg.Memory[N, K], v: wg.Memory[N, L], c: wg.Memory[M, L]):
        @wg.iterate(N, init=0.0)
        def out(acc):
            return wg.mma(wg.sparse_mma(wg.read(values), wg.read(metadata), wg.read(b)).to(v.dtype), wg.read(v), acc)

        wg.write(out, c)

    (values, metadata, dense), c = random_sparse(64, 48, torch.float16), blank(64, 16)
    b, v = (whole_numbers(80, width, dtype=torch.float16) for width in (48, 16))
    machine.run(kernel, values, metadata, b, v, c)
    assert_equal(c, dense @ b.double().T @ v.double())


def test_two_products_in_flight(machine):
    @wg.kernel(grid={M: 64, N: 16}, loop={K: 32})
    def kernel(values: Values, metadata: Metadata, b: wg.Memory[N, K], d: wg.Memory[N, K], c: wg.Memory[M, N]):
        @wg.iterate(K, init=(0.0, 0.0))
        def products(*sums):
            kept, words = wg.read(values), wg.read(metadata)
            return tuple(wg.sparse_mma(kept, words, wg.read(right), acc) for right, acc in zip((b, d), sums))

        wg.write(products[0] - products[1], c)

    (values, metadata, dense), (b, d) = random_sparse(64, 160, BF16), whole_numbers(2, 16, 160, dtype=BF16)
    machine.run(kernel, values, metadata, b, d, c := blank(64, 16))
    assert_equal(c, dense @ (b - d).double().T)


def test_a_dense_product_in_flight_before_a_sparse_one(machine):
    @wg.kernel(grid={M: 64, N: 16}, loop={K: 64})
    def kernel(values: Values, metadata: Metadata, a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, N]):
        @wg.iterate(K, init=(0.0, 0.0))
        def products(first, second):
            right = wg.read(b)
            return wg.mma(wg.read(a), right, first), wg.sparse_mma(wg.read(values), wg.read(metadata), right, second)

        wg.write(products[0] + products[1], c)

    values, metadata, dense = random_sparse(64, 192, BF16)
    a, b = (whole_numbers(rows, 192, dtype=BF16) for rows in (64, 16))
    machine.run(kernel, values, metadata, a, b, c := blank(64, 16))
    assert_equal(c, (dense + a) @ b.double().T)


def test_a_divided_dim_follows_its_tile(machine):
    @wg.kernel(grid={M: 8})
    def kernel(x: wg.Memory[M / 4], y: wg.Memory[M / 4], length: wg.Size[M]):
        wg.write(wg.read(x) + 1, y)

    machine.run(kernel, x := whole_numbers(6), y := blank(6), 21)
    assert_equal(y, x + 1)


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
@pytest.mark.parametrize(
    ("dtype", "tile", "advice"), [(torch.int8, 96, "64; 64 or 128"), (BF16, 48, "32; 32 or 64"), (BF16, 16, "32; 32 ")]
)
def test_the_atom_divides_the_k_tile(target, dtype, tile, advice):
    unbound = wg.kernel(sparse_gemm.__wrapped__, grid={M: 128, N: 128}, loop={K: tile})
    message = f"K tile size {tile} must be divisible by the sparse MMA K atom {advice}"
    for kernel in (tiled(128, 128, tile), unbound):
        with pytest.raises(ValueError, match=message) as caught:
            compiled(kernel, dtype, target)
        assert isinstance(caught.value, wg.Error)


def test_the_cpu_takes_any_k_tile(hardware):
    check_gemm(hardware, tiled(depth=48 if hardware.name == "cpu" else 64), 20, 20, 100)


def test_gfx942_refuses_it_by_name():
    with pytest.raises(wg.Error, match=r"wg.sparse_mma does not run on gfx942"):
        compiled(sparse_gemm, BF16, "gfx942")


@pytest.mark.parametrize(
    ("argument", "tensor", "message"),
    [
        (0, meta(8, 30, dtype=BF16), r"K is 64 in b, so K/2 must be 32 in values, not 30"),
        (1, meta(8, 4, dtype=torch.int32), r"K is 64 in b, so K/32 must be 2 in metadata, not 4"),
        (1, meta(8, 2, dtype=torch.int16), r"metadata must be i32, not torch.int16"),
        (2, meta(8, 64, dtype=torch.float16), r"cannot multiply bf16 by f16"),
    ],
)
def test_bad_arguments(argument, tensor, message):
    arguments = [meta(8, 32, dtype=BF16), meta(8, 2, dtype=torch.int32), meta(8, 64, dtype=BF16), meta(8, 8)]
    arguments[argument] = tensor
    with pytest.raises(wg.Error, match=message):
        sparse_gemm.compile(*arguments, target="cpu")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda v, e, b: wg.sparse_mma(b, e, v), r"takes values with dims like \[M, K/2\]"),
        (lambda v, e, b: wg.sparse_mma(v, e, b * wg.full(M, 1, b.dtype)), r"give batch dims a tile of 1"),
        (lambda v, e, b: wg.sparse_mma(v, v, b), r"must be i32\[K/32, M\], not bf16\[K/2, M\]"),
        (lambda v, e, b: wg.sparse_mma(v.to(wg.f32), e, b.to(wg.f32)), r"cannot multiply f32 by f32"),
        (lambda v, e, b: wg.when(wg.index(K) < wg.index(M))(lambda: wg.sparse_mma(v, e, b)), r"only b can be zeroed"),
        (lambda v, e, b: wg.Memory[M, K / 3], r"divided by a power of two"),
        (lambda v, e, b: wg.index(K % 2), r"K % 2 only says where to reduce"),
    ],
)
def test_bad_kernels(body, message):
    @wg.kernel
    def kernel(values: Values, metadata: Metadata, b: wg.Memory[N, K], c: wg.Memory[M, N]):
        body(wg.read(values), wg.read(metadata), wg.read(b))

    with refused(message):
        compiled(kernel, BF16, "cpu")


def test_a_divided_dim_needs_a_sized_dim_and_a_tile_to_divide():
    def copy(x: wg.Memory[M / 4], y: wg.Memory[M] | None):
        wg.write(wg.read(x), x)

    with refused("nothing gives M a size"):
        wg.kernel(copy).compile(meta(2), None, target="cpu")
    with refused("M tile size 1 cannot be divided"):
        wg.kernel(copy, grid={M: 1}).compile(meta(2), meta(8), target="cpu")
    with pytest.raises(ValueError, match="tile of M is 6.*multiple of 4; 8 would work"):
        wg.kernel(copy).configure(grid={M: 6}).compile(meta(2), meta(8), target="sm_80")
