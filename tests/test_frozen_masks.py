"""Frozen masks: their packed copy in kernels, and the summaries that they keep, under each of torch's tools."""

import io
import itertools
import pickle
from collections import Counter
from functools import partial

import pytest
import torch
from attention_support import plain_attention
from support import assert_close, assert_equal, blank, frozen, meta, needs_driver, whole_numbers
from sweeps import sweeps
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import wavegen as wg
from wavegen.functional import attention
from wavegen.masks import tables

B, M, N, D = wg.dims("B M N D")


def random_mask(*shape):
    return torch.rand(shape) < 0.5


@pytest.mark.parametrize(
    ("distinct", "size"),
    [((3, 64, 256), 3 * 8 * 256), ((1, 1, 256), 32), ((3, 64, 1), 3 * 8), ((1, 1, 1), 1)],
    ids=str,
)
def test_it_takes_a_bit_for_each_distinct_element(distinct, size):
    mask = random_mask(*distinct).expand(1000, 3, 64, 256)
    kept = frozen(mask)
    assert kept._bits.untyped_storage().nbytes() == size and kept.frozen() is kept
    for each in (kept, pickle.loads(pickle.dumps(kept))):
        assert each.shape == mask.shape and each.tensor.stride(0) == 0 and torch.equal(each.tensor[-1], mask[0])


@wg.kernel(grid={M: 12, N: 32})
def shifted(mask: wg.Memory[M, N], order: wg.Memory[N], out: wg.Memory[M, N], by: int):
    rows, columns = wg.index(M) + by, wg.index(N) + by
    reads = wg.read(mask), wg.read(mask, at={M: rows, N: columns}), wg.read(mask, at={N: wg.read(order)})
    wg.write(sum(read.to(wg.i32) << place for place, read in enumerate(reads)), out)


@pytest.mark.parametrize("distinct", [(21, 45), (1, 45), (21, 1)], ids=str)
def test_it_reads_as_its_tensor_at_any_position(machine, distinct):
    mask, order = random_mask(*distinct).expand(21, 45), torch.randint(-3, 48, (45,))
    padded = torch.nn.functional.pad(mask.int(), (3, 3, 3, 3))
    for by in (-3, 2):
        machine.run(shifted, frozen(mask), order, out := blank(21, 45, dtype=torch.int32), by)
        moved = padded[3 + by : 24 + by, 3 + by : 48 + by]
        assert_equal(out, mask + 2 * moved + 4 * padded[3:-3, order + 3], by)


@wg.kernel(grid={M: 64}, loop={N: 128})
def product(a: wg.Memory[M, D], b: wg.Memory[N, D], mask: wg.Memory[M, N], out: wg.Memory[M, D], *, listed=True):
    @wg.iterate(N, init=0.0, where=(lambda: wg.read(mask)) if listed else None)
    def total(acc):
        scores = wg.mma(wg.read(a), wg.read(b))
        return wg.mma((scores if listed else wg.where(wg.read(mask), scores, 0)).to(wg.f16), wg.read(b), acc)

    wg.write(total, out)


@pytest.mark.parametrize(("rows", "listed"), [(75, False), (1, True), (5, False)])
def test_its_tiles_pass_through_shared_memory(machine, rows, listed):
    a, b = (whole_numbers(count, 32, dtype=torch.float16) for count in (5 if rows == 5 else 75, 300))
    mask, out = random_mask(rows, 300).expand(len(a), 300), blank(len(a), 32)
    machine.run(product, a, b, frozen(mask), out, listed=listed)
    assert_equal(out, (a.double() @ b.double().T * mask) @ b.double())


@pytest.mark.parametrize(("target", "listed", "op"), [("sm_90a", True, "fill"), ("sm_80", False, "copy")])
def test_its_tiles_are_loaded_as_a_plain_masks_in_an_eighth_of_the_bytes(target, listed, op):
    def loads(form):
        a, mask = meta(256, 32, dtype=torch.float16), form(meta(256, 256, dtype=torch.bool))
        graph = product.compile(a, a, mask, meta(256, 32), listed=listed, target=target)._stages.scheduled
        moves = [
            node.attrs for node in graph.walk() if "access" in node.attrs and node.attrs["access"].tensor == "mask"
        ]
        assert moves and {node.op for node in graph.walk() if any(node.attrs is each for each in moves)} == {op}
        return {(each["buffer"].stages, each["buffer"].row_bytes, each["buffer"].tile_bytes) for each in moves}

    ((stages, row_bytes, tile_bytes),) = loads(wg.BlockMask)
    assert loads(frozen) == {(stages, row_bytes, tile_bytes // 8)}


# Summaries.


@pytest.fixture
def made(monkeypatch):
    """Counts the passes over a mask, and the tables."""
    counts = Counter()
    for name, key in (("_flag_granules", "passes"), ("_list_live_tiles", "tables")):

        def counted(*args, kernel=getattr(tables, name), key=key, **constants):  # noqa: B008
            counts[key] += 1
            kernel(*args, **constants)

        monkeypatch.setattr(tables, name, counted)
    torch._dynamo.reset()
    return counts


def operands(device, queries=150):
    dtype = torch.float32 if device == "cpu" else torch.float16
    x = [torch.randn(1, 2, length, 16, device=device, dtype=dtype, requires_grad=True) for length in (queries, 260)]
    mask = random_mask(queries, 260).to(device)
    mask[:, :128], mask[:128, 128:256], mask[:, -1] = False, True, True
    return *x, mask


def check(layer, q, k, given, mask):
    """`layer(q, k, given)` is attention under `mask`, in both passes."""
    out, expected = layer(q, k, given), plain_attention(q.double(), k.double(), k.double(), mask)
    tolerance, upstream = 2e-2 if q.is_cuda else 1e-4, torch.randn_like(out)
    results = [
        (x, *(torch.autograd.grad(x, (q, k), upstream.to(x.dtype)) if out.requires_grad else ()))
        for x in (out, expected)
    ]
    for actual, wanted in zip(*results):
        assert_close(actual, wanted, tolerance, tolerance)


def layer(q, k, mask):
    return attention(q, k, k, mask)


def selectively_checkpointed(q, k, mask):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.wavegen.attention.default])
    return checkpoint(layer, q, k, mask, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("form", [torch.as_tensor, wg.BlockMask])
def test_a_plain_mask_is_summarised_on_each_call_once_for_both_passes(hardware, made, form):
    q, k, mask = operands(hardware.device)
    given = form(mask)
    for calls in (1, 2):
        check(layer, q, k, given, mask)
        assert made["passes"] == calls
        mask.data.copy_(mask.flip(1))


@pytest.mark.parametrize("tool", ["eager", "aot_eager", *sweeps("inductor"), "checkpoint"])
def test_a_frozen_mask_keeps_its_summaries_and_is_never_unpacked(hardware, made, tool, monkeypatch):
    monkeypatch.setattr("wavegen.runtime.block_mask.unpack", None)
    function = {"eager": layer, "checkpoint": selectively_checkpointed}.get(tool)
    function = function or torch.compile(layer, backend=tool, fullgraph=True, dynamic=tool == "aot_eager")
    for number, queries in enumerate((150, 150, 149), 1):  # one shape twice, and two shapes with the same bits' shape
        q, k, mask = operands(hardware.device, queries)
        with torch.inference_mode():
            kept = frozen(changed := mask.clone())
            changed.fill_(True)
        check(function, q, k, kept, mask)
        before = made.copy()
        check(function, q, k, kept, mask)
        assert made == before and made["passes"] == number
        if tool == "inductor":
            break


def test_replays_tell_the_forms_and_the_masks_apart(hardware):
    q, k, mask = operands(hardware.device)
    with torch.inference_mode():
        for each, form in itertools.product((mask, mask.flip(1)), (frozen, wg.BlockMask, frozen, torch.clone)):
            check(layer, q, k, form(each), each)


def test_a_mask_frozen_in_compiled_code(hardware, made):
    def freezing(q, k, mask):
        kept = frozen(mask)
        mask.logical_not_()
        return layer(q, k, kept)

    q, k, mask = operands(hardware.device)
    check(torch.compile(freezing, backend="aot_eager", fullgraph=True), q, k, mask.clone(), mask)


class Masked(torch.nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = frozen(mask)

    def forward(self, q, k, other):
        return layer(q, k, self.mask), layer(q, k, frozen(other))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_its_frozen_mask(hardware, made, strict):
    q, k, mask = operands(hardware.device)
    file = io.BytesIO()
    torch.export.save(torch.export.export(Masked(mask), (q, k, mask[:1].expand_as(mask)), strict=strict), file)
    loaded, other = torch.export.load(file).module(), mask.flip(1)
    for place, expected in enumerate((mask, other)):
        check(lambda *args, place=place: loaded(*args)[place], q, k, other, expected)


@wg.kernel(grid={M: 32}, loop={N: 32})
def row_sums(x: wg.Memory[M, N], mask: wg.Memory[M, N], out: wg.Memory[M]):
    wg.write(wg.iterate(N, init=0.0, where=lambda: wg.read(mask))(lambda total: wg.sum(wg.read(x), total, dim=N)), out)


@pytest.mark.parametrize(("form", "passes"), [(frozen, 1), (wg.BlockMask, 2)])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_users_op_takes_either_form(hardware, made, compiled, form, passes):
    def backward(d_out, x, mask, out):
        return {"x": d_out[:, None] * mask.tensor}

    op = row_sums.as_op("frozen_masks::row_sums", returns="out", backward=backward)
    function = torch.compile(lambda *args: op(*args), backend="aot_eager", fullgraph=True) if compiled else op
    x, mask = whole_numbers(50, 70).to(hardware.device).requires_grad_(), random_mask(50, 70).to(hardware.device)
    given = form(mask)
    for _ in range(2):
        out = function(x, given)
        assert torch.equal(out, (x * mask).sum(1)) and torch.equal(*torch.autograd.grad(out.sum(), x), mask.float())
    assert made == {"passes": passes, "tables": passes}


@pytest.mark.parametrize(("form", "passes"), [(frozen, 1), (wg.BlockMask, 2)])
def test_a_bare_kernel_in_compiled_code_takes_either_form(hardware, made, form, passes):
    @torch.compile(fullgraph=True)
    def function(x, mask):
        row_sums(x, mask, out := x.new_empty(len(x)))
        return out

    x, mask = whole_numbers(50, 70).to(hardware.device), random_mask(50, 70).to(hardware.device)
    given = form(mask)
    for _ in range(2):
        assert torch.equal(function(x, given), (x * mask).sum(1))
    assert made["passes"] == passes


@pytest.mark.parametrize("form", [torch.as_tensor, wg.BlockMask])
def test_a_change_between_the_passes_never_gives_a_wrong_gradient(hardware, form):
    def changing(q, k, mask):
        out = layer(q, k, form(mask))
        with torch.inference_mode(mask.is_inference()):
            mask.logical_not_()
        return out

    q, k, mask = operands(hardware.device)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        check(changing, q, k, mask.clone(), mask)
    with torch.inference_mode():
        uncounted = mask.clone()
    check(changing, q, k, uncounted, mask)


@pytest.mark.gpu
def test_a_graph_follows_a_plain_mask_and_not_a_frozen_one():
    needs_driver()
    q, k, mask = operands("cuda")
    before, graph = mask.clone(), torch.cuda.CUDAGraph()
    plain, kept = wg.BlockMask(mask), frozen(mask)
    with torch.no_grad():
        for each in (plain, frozen(mask)):  # compiles
            layer(q, k, each)
        with torch.cuda.graph(graph):
            outs = [layer(q, k, each) for each in (plain, kept, frozen(mask))]
        check(layer, q, k, kept, before)  # ahead of the first replay
        for _ in range(2):
            mask.copy_(mask.flip(1))
            graph.replay()
            for out, expected in zip(outs, (mask, before, mask)):
                check(lambda *_, out=out: out, q, k, None, expected)
            check(layer, q, k, plain, mask)


@pytest.mark.gpu
def test_frozen_masks_in_torchs_own_graphs(made):
    needs_driver()
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    q, k, mask = operands("cuda")
    with torch.no_grad():
        for shift in range(5):
            torch.compiler.cudagraph_mark_step_begin()
            rolled = mask.roll(50 * shift, 1)
            check(compiled, q, k, frozen(rolled), rolled)
