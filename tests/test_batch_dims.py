"""A product's batch dims keep the tensor cores, whatever their tiles."""

import pytest
import torch
from support import assert_equal, blank, meta, whole_numbers
from tiled_examples import attention

import wavegen as wg

B, H, M, N, K = wg.dims("B H M N K")
BF16 = torch.bfloat16


@wg.kernel(grid={B: 2, H: 4, M: 64, N: 32}, loop={K: 32})
def heads(a: wg.Memory[B, H, M, K], b: wg.Memory[B, N, K], c: wg.Memory[B, H, M, N], total: wg.Memory[B, M, N]):
    """B is in both operands, and H in one."""

    @wg.iterate(K, init=0.0)
    def product(acc):
        return wg.mma(wg.read(a), wg.read(b), acc)

    wg.write(product + wg.index(B) * 10 + wg.index(H), c)
    wg.atomic_add(wg.sum(product, dim=H), total)


@wg.kernel(grid={M: 64, N: 32}, loop={B: 2})
def summed(a: wg.Memory[B, M, K], b: wg.Memory[B, N, K], c: wg.Memory[M, N]):
    @wg.iterate(B, init=0.0)
    def total(acc):
        return wg.sum(wg.mma(wg.read(a), wg.read(b), dim=K), acc, dim=B)

    wg.write(total, c)


@pytest.mark.thinned
@pytest.mark.parametrize("options", [{}, {"grid": {B: 2, H: 4}}, {"grid": {B: 2}, "persistent": True}], ids=str)
def test_every_batch_is_computed_once(machine, options):
    a, b = whole_numbers(3, 5, 70, 40, dtype=BF16), whole_numbers(3, 24, 40, dtype=BF16)
    c, total = blank(3, 5, 70, 24), torch.zeros(3, 70, 24)
    machine.run(heads.configure(**options), a, b, c, total)
    product = a.float() @ b.float().mT[:, None]
    assert_equal(c, product + (torch.arange(3)[:, None] * 10 + torch.arange(5))[..., None, None])
    assert_equal(total, product.sum(1))


@pytest.mark.thinned
def test_a_loop_along_a_batch_dim(machine):
    a, b, c = whole_numbers(3, 70, 32, dtype=BF16), whole_numbers(3, 24, 32, dtype=BF16), blank(70, 24)
    machine.run(summed, a, b, c)
    assert_equal(c, (a.float() @ b.float().mT).sum(0))


@pytest.mark.parametrize(("configured", "tiles"), [({}, (1, 1)), ({B: 2}, (2, 1))], ids=str)
def test_the_product_is_on_wgmma_and_a_configured_tile_is_met(configured, tiles):
    tensors = meta(8, 8, 256, 256, dtype=BF16), meta(8, 256, 256, dtype=BF16), meta(8, 8, 256, 256), meta(8, 256, 256)
    compiled = heads.configure(grid=configured).compile(*tensors, target="sm_90a")
    assert compiled.scheduled.count("plan=wgmma") == 1
    assert compiled.schedule.grid[:2] == (("B", tiles[0]), ("H", tiles[1]))
    assert f"// grid: ((B, {tiles[0]}), (H, 1)" in compiled.scheduled


def test_tiny_matrices_stay_together():
    @wg.kernel(grid={B: 64})
    def tiny(a: wg.Memory[B, M, K], b: wg.Memory[B, N, K], c: wg.Memory[B, M, N]):
        wg.write(wg.mma(wg.read(a), wg.read(b)), c)

    compiled = tiny.compile(*(meta(1024, 4, 4, dtype=BF16) for _ in range(3)), target="sm_90a")
    assert compiled.schedule.grid == (("B", 64),)


def test_causal_attention_walks_its_batches_inside_mirrored_tiles():
    q, k, v = torch.randn(3, 1, 3, 272, 64).to(BF16)
    one, two = blank(*q.shape, dtype=BF16), blank(*q.shape, dtype=BF16)
    with wg.simulate("sm_90a"):
        attention(q, k, v, one, 0.125, causal=True)
        attention.configure(grid={H: 2}, balance=True, persistent=True)(q, k, v, two, 0.125, causal=True)
    assert torch.equal(one, two)
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    torch.testing.assert_close(two.float(), expected, atol=0.02, rtol=0.01)


@wg.kernel(grid={B: 1, M: 16, H: 1}, loop={N: 512})
def running_sums(x: wg.Memory[B, N, H], out: wg.Memory[B, M, H]):
    @wg.iterate(N, init=0.0, where=lambda: wg.index(N) <= wg.index(M))
    def total(acc):
        return wg.sum(wg.read(x) + 0.0 * wg.index(M), acc, dim=N)

    wg.atomic_add(total, out)


@pytest.mark.parametrize("batch, length", [(1, 40), (5, 100), (23, 200)])
def test_batches_that_take_their_longest_tiles_together_take_each_once(machine, batch, length):
    """The last case has two bands of batches, and the second is one short."""
    x, out = whole_numbers(batch, length, 2), torch.zeros(batch, length, 2)
    machine.run(running_sums, x, out)
    assert_equal(out, x.double().cumsum(1))
    assert running_sums.compile(x, out, target="sm_80").schedule.balance
