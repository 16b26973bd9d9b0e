"""ptxas loses a wgmma's left operand that a loop does not change, unless each step renews it."""

import pytest
import torch
from support import assert_equal, blank, meta, whole_numbers

import wavegen as wg

M, N, D, E = wg.dims("M N D E")

LEFT_OPERANDS = {
    "outside": lambda outside, inside: outside,
    "under a changing mask": lambda outside, inside: wg.where(inside() > 0, outside, 0),
    "in some registers": lambda outside, inside: wg.where(wg.index(D) < 16, outside, inside()),
    "changing": lambda outside, inside: outside + inside(),
    "changing and masked": lambda outside, inside: wg.where(wg.index(D) < 16, 0, outside + inside()),
}


@wg.kernel(grid={M: 64}, loop={N: 64})
def chain(q: wg.Memory[M, D], k: wg.Memory[N, D], v: wg.Memory[N, E], out: wg.Memory[M, E], *, left: str = "outside"):
    doubled = wg.read(q) * 2

    @wg.iterate(N, init=0.0)
    def total(acc):
        keys = wg.read(k)
        queries = LEFT_OPERANDS[left](doubled, lambda: wg.max(keys, dim=N))
        return wg.mma(wg.mma(queries, keys).to(v.dtype), wg.read(v), acc)

    wg.write(total, out)


@pytest.mark.parametrize("options", [{}, {"pipeline": False}, {"producer": False}], ids=str)
def test_an_unchanging_operand_lasts_through_the_loop(machine, options):
    if machine.name not in ("sm_90a", "gpu"):
        pytest.skip("only Hopper has wgmma")
    q, k, v = (whole_numbers(rows, 64, dtype=torch.float16, low=-1, high=2) for rows in (64, 192, 192))
    machine.run(chain.configure(**options), q, k, v, out := blank(64, 64))
    assert_equal(out, 2 * q.double() @ k.double().T @ v.double())


@pytest.mark.parametrize("left", LEFT_OPERANDS)
def test_only_what_may_not_change_is_renewed(left):
    x = meta(256, 64, dtype=torch.float16)
    scheduled = chain.configure(pipeline=False).compile(x, x, x, x, left=left, target="sm_90a").scheduled
    assert scheduled.count("renews") == (not left.startswith("changing"))


def test_each_register_is_renewed_inside_the_loop():
    x = meta(256, 64, dtype=torch.float16)
    ptx = chain.configure(pipeline=False).compile(x, x, x, x, target="sm_90a").asm
    step = ptx[: ptx.index("wgmma.mma_async")].rpartition("\n$L__")[2]
    assert step.count(", idle;") == ptx.count(", idle;") == 16
