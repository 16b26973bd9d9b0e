"""The matrix instructions and TMA, against layouts in the form that CuTe and AMD give them."""

import pytest
import torch
from simulated_graphs import FROM_TORCH, Machine, fault, small_integers, warpgroup_rows

from wavegen.ir import TensorMap, Vector, bf16, f32, i32, i64
from wavegen.targets import instructions as op


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("target", "record", "shape", "a_layout", "b_layout", "c_layout"),
    [
        (
            "sm_80",
            op.MmaSync,
            (16, 8, 16),
            ([(4, 32), (8, 1)], [(2, 16), (2, 8), (2, 128)]),
            ([(4, 16), (8, 1)], [(2, 8), (2, 64)]),
            ([(4, 32), (8, 1)], [(2, 16), (2, 8)]),
        ),
        (
            "gfx942",
            lambda dtype: op.Mfma(16, dtype),
            (16, 16, 16),
            ([(16, 1), (4, 64)], [(4, 16)]),
            ([(16, 1), (4, 64)], [(4, 16)]),
            ([(16, 16), (4, 4)], [(4, 1)]),
        ),
        (
            "gfx942",
            lambda dtype: op.Mfma(32, dtype),
            (32, 32, 8),
            ([(32, 1), (2, 128)], [(4, 32)]),
            ([(32, 1), (2, 128)], [(4, 32)]),
            ([(32, 32), (2, 4)], [(4, 1), (4, 8)]),
        ),
    ],
)
def test_one_waves_mma(target, record, shape, a_layout, b_layout, c_layout, dtype):
    """The layouts are over column-major (M, K), (N, K) and (M, N)."""
    rows, columns, depth = shape
    a, b = small_integers(depth, rows + columns, dtype=dtype).split([rows, columns], 1)
    c = small_integers(columns, rows, dtype=torch.float32)
    expected = c + b.float().T @ a.float()
    m = Machine(a.contiguous(), b.contiguous(), c, target=target)
    operands = [m.load_fragment(slot, layout) for slot, layout in enumerate((a_layout, b_layout, c_layout))]
    m.store_fragment(m.do(record(FROM_TORCH[dtype]), *operands, gives=[operands[2].type]), 2, c_layout)
    m.run()
    assert torch.equal(c, expected)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_stmatrix_and_ldmatrix(count, transpose):
    matrices = torch.arange(count * 64.0).to(torch.bfloat16).view(count, 8, 8)
    stored, loaded = torch.zeros_like(matrices), torch.zeros_like(matrices)
    m = Machine(matrices, stored, loaded, shared=128 * count)
    layout, row = ([(32, 2)], [(2, 1), (count, 64)]), m.mul(m.lane, 16)
    m.do(op.StoreMatrix(count, transpose), m.load_fragment(0, layout), row)
    m.do(op.WaveSync())
    m.store(m.load_shared(m.mul(m.lane, 4 * count), bf16, 2 * count), 1, m.mul(m.lane, 2 * count))
    m.store_fragment(m.do(op.LoadMatrix(count, transpose), row, gives=[Vector(bf16, 2 * count)]), 2, layout)
    m.run()
    assert torch.equal(stored, matrices.mT if transpose else matrices)
    assert torch.equal(loaded, matrices)


def test_ldmatrix_rows_are_aligned():
    m = Machine()
    m.do(op.LoadMatrix(4, False), m.mul(m.lane, 24), gives=[Vector(bf16, 8)])
    with fault("offset 24 is not a multiple of 16"):
        m.run()


def load_boxes(m, boxes, size, barrier=32760):
    """`boxes` holds (map, shared offset, *coordinates)."""

    def issue():
        m.do(op.MbarrierInit(1), barrier)
        m.do(op.MbarrierInitFence())
        m.do(op.MbarrierExpect(size), barrier)
        for map, offset, *coordinates in boxes:
            m.do(op.TmaLoad(map), offset, barrier, *coordinates)

    m.only(m.wave, 0, issue)
    m.barrier()
    m.do(op.MbarrierWait(), barrier, 0)


@pytest.mark.parametrize(
    ("swizzle", "flips"),
    [(0, [0] * 8), (32, [0, 0, 0, 0, 1, 1, 1, 1]), (64, [0, 0, 1, 1, 2, 2, 3, 3]), (128, list(range(8)))],
)
def test_tma_swizzles_rows_and_fills_with_zeros(swizzle, flips):
    chunks = (swizzle or 48) // 16
    x = torch.arange(1, 1 + 2 * 12 * 40, dtype=torch.int32).view(2, 12, 40)[:, :, : 4 * chunks + 1]
    out = torch.zeros(16, chunks, 4, dtype=torch.int32)
    m = Machine(x, out, maps=[TensorMap(0, (2, 1, 0), (4 * chunks, 16, 1), swizzle)])
    load_boxes(m, [(0, 1024, 4, -2, 1)], out.nbytes)
    m.store(m.load_shared(m.mul(m.lane, 8 * chunks), i32, 2 * chunks, shift=1024), 1, m.mul(m.lane, 2 * chunks))
    m.run()
    box = torch.nn.functional.pad(x[1, :, 4:], (0, 3, 2, 2)).view(16, chunks, 4)
    assert out.tolist() == [[box[r, c ^ flips[r % 8]].tolist() for c in range(chunks)] for r in range(16)]


def test_tma_store_undoes_the_swizzle_and_drops_what_is_outside():
    x, whole = small_integers(8, 64), torch.zeros(10, 80, dtype=torch.bfloat16)
    m = Machine(x, whole[:7, :50], maps=[TensorMap(slot, (1, 0), (64, 8), 128) for slot in range(2)])
    load_boxes(m, [(0, 0, 0, 0)], x.nbytes)
    m.do(op.TmaStore(1), 0, 8, 2)
    m.do(op.TmaStoreWait(0))
    m.run()
    assert torch.equal(whole, torch.nn.functional.pad(x[:5, :42], (8, 30, 2, 3)))


@pytest.mark.parametrize(
    ("columns", "axes", "box", "swizzle", "offset", "start", "message"),
    [
        (64, (1, 0), (8, 8), 0, 64, 0, "not a multiple of 128"),
        (64, (1, 0), (64, 8), 128, 512, 0, "not a multiple of 1024"),
        (64, (1, 0), (8, 264), 0, 0, 0, "1 to 256"),
        (64, (1, 0), (64, 8), 64, 0, 0, "rows of 128 bytes"),
        (64, (1, 0), (4, 8), 0, 0, 0, "rows of 8 bytes"),
        (64, (0, 1), (8, 8), 0, 0, 0, "stride of 1"),
        (60, (1, 0), (8, 8), 0, 0, 0, "multiples of 16 bytes"),
        (64, (1, 0), (8, 8), 0, 0, 4, "start at element 4"),
        (64, (1, 0), (8, 8), 0, 32768, 0, "out of bounds"),
        (64, (1, 0), (8, 16), 0, 0, 0, "more than is expected"),
        (64, (1, 0), (8, 4), 0, 0, 0, "(?s)deadlock.*64 of 128 bytes"),
    ],
)
def test_tma_rules(columns, axes, box, swizzle, offset, start, message):
    m = Machine(small_integers(16, columns), maps=[TensorMap(0, axes, box, swizzle)])
    load_boxes(m, [(0, offset, start, 0)], 128)
    with fault(message):
        m.run()


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize("mn_major", [False, True])
@pytest.mark.parametrize("a_in_registers", [False, True])
def test_wgmma_reads_what_tma_wrote(swizzle, mn_major, a_in_registers):
    """Each operand lies in panels as wide as the swizzle, cut along its contiguous axis."""
    a, b, c = small_integers(64, 64), small_integers(128, 64), torch.zeros(64, 128)
    stored = [x.T.contiguous() if mn_major else x for x in (a, b)]
    span, starts = swizzle or 16, (0, a.nbytes)
    maps = [TensorMap(slot, (1, 0), (span // 2, len(x)), swizzle) for slot, x in enumerate(stored)]
    m = Machine(*stored, a, c, waves=4, maps=maps)
    panels = [(slot, column) for slot, x in enumerate(stored) for column in range(0, x.shape[1], span // 2)]
    load_boxes(m, [(i, starts[i] + 2 * j * len(stored[i]), j, 0) for i, j in panels], a.nbytes + b.nbytes)

    def descriptor(slot, k):
        panel = span * len(stored[slot])
        offset = k * span if mn_major else 2 * k // span * panel + 2 * k % span
        strides = (8 * span, panel) if mn_major and not swizzle else (panel, 8 * span)
        return m.descriptor(starts[slot] + offset, swizzle, *strides)

    whole = m.tie(op.WgmmaFence(), m.load_fragment(2, warpgroup_rows(64)))
    record, total = op.Wgmma(128, bf16, mn_major and not a_in_registers, mn_major), []
    for k in range(0, 64, 16):
        left = m.build([m.extract(whole, k // 2 + i) for i in range(8)]) if a_in_registers else descriptor(0, k)
        total = [m.do(record, left, descriptor(1, k), *total, gives=[Vector(f32, 64)])]
    m.do(op.WgmmaCommit())
    m.store_fragment(m.tie(op.WgmmaWait(0), *total), 3, warpgroup_rows(128))
    assert m.run()["Wgmma"] == 4
    assert torch.equal(c, a.float() @ b.float().T)


def multiply_ones(flaw):
    out = torch.zeros(64, 8)
    m = Machine(out, waves=3 if flaw == "three waves" else 4)
    for half in range(2):
        m.store_shared(m.constant(1, Vector(bf16, 8)), m.mul(m.lane, 16), shift=512 * half)
    if flaw != "no proxy fence":
        m.do(op.ProxyFence())
    m.barrier()
    a, start = m.constant(1, Vector(bf16, 8)), m.constant(2, Vector(f32, 4))
    if flaw != "no fence":
        a, start = m.tie(op.WgmmaFence(), a, start)
    if flaw == "computed after the fence":
        (start,) = m.loop(0, 1, 1, [start], lambda _, x: [m.add(x, x)])
    b = {
        "no base": m.constant(1 << 62, i64),
        "misaligned": m.descriptor(128),
        "descriptors differ": m.descriptor(m.mul(m.wave, 32)),
    }.get(flaw, m.descriptor(0))
    record = op.Wgmma(8, bf16, False, False)
    first = m.do(record, a, b, start, gives=[start.type])
    second = m.do(record, a, b, first, gives=[start.type])
    if flaw != "no commit":
        m.do(op.WgmmaCommit())
    if flaw != "no wait":
        early = first if flaw == "overwritten" else second
        waited = m.tie(op.WgmmaWait(1 if flaw == "short wait" else 0), early)
        m.store_fragment(second if flaw == "past the wait" else waited, 0, warpgroup_rows(8))
    m.run()
    return out


def test_wgmma_reads_fenced_stores():
    assert multiply_ones(None).eq(34).all()


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("three waves", "all four waves"),
        ("no proxy fence", "no ProxyFence"),
        ("no fence", "no WgmmaFence"),
        ("computed after the fence", "computed after the last WgmmaFence"),
        ("no base", "out of bounds"),
        ("misaligned", "misaligned"),
        ("descriptors differ", "same descriptors"),
        ("no commit", "pending result"),
        ("short wait", "pending result"),
        ("past the wait", "pending result"),
        ("overwritten", "later Wgmma has overwritten"),
        ("no wait", "not waited for before the wave exits"),
    ],
)
def test_wgmma_rules(flaw, message):
    with fault(message):
        multiply_ones(flaw)
