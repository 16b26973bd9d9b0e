"""Conditions that compare two vectors, as a document mask does, and workgroups that draw their tiles."""

import pytest
import torch
from support import assert_equal, blank, guarded, meta, whole_numbers

import wavegen as wg

B, M, N, D = wg.dims("B M N D")

CONDITIONS = {
    "equal": lambda rows, columns, m, n: (rows == columns) & (n <= m + 40),
    "or the first": lambda rows, columns, m, n: (rows == columns) | (columns == 0),
    "near": lambda rows, columns, m, n: (rows - columns < 2) & (columns <= rows),
}


@wg.kernel(grid={B: 1, M: 128}, loop={N: 32})
def product(
    a: wg.Memory[M, D],
    b: wg.Memory[N, D],
    rows: wg.Memory[B, M],
    columns: wg.Memory[B, N],
    out: wg.Memory[B, M, D],
    *,
    kept,
):
    @wg.iterate(N, init=0.0, where=lambda: kept(wg.read(rows), wg.read(columns), wg.index(M), wg.index(N)))
    def total(acc):
        return wg.mma(wg.mma(wg.read(a), wg.read(b)).to(wg.f16), wg.read(b), acc, dim=N)

    wg.write(total, out)


def check(run, rows, columns, name="equal", kernel=product):
    a, b = (whole_numbers(ids.shape[1], 16, dtype=torch.float16) for ids in (rows, columns))
    run(kernel, a, b, guarded(rows), guarded(columns), out := blank(len(rows), len(a), 16), kept=CONDITIONS[name])
    mask = CONDITIONS[name](rows[:, :, None], columns[:, None], torch.arange(len(a))[:, None], torch.arange(len(b)))
    assert_equal(out, (a.double() @ b.double().T * mask) @ b.double())


def documents(*lengths, dtype=torch.int32):
    return torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(dtype)


def counts(*args, multiprocessors=2, **options):
    with wg.simulate("sm_90a") as simulation:
        simulation.multiprocessors = multiprocessors
        check(lambda kernel, *args, **constants: kernel(*args, **constants), *args, **options)
    return simulation.counts


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("name", "dtype"), [("equal", torch.int32), ("or the first", torch.int64), ("near", torch.int16)], ids=str
)
def test_documents_in_and_out_of_order(machine, name, dtype):
    rows = torch.stack([documents(20, 100, 8, 130, 2, dtype=dtype), 4 - documents(1, 1, 250, 4, 4, dtype=dtype)])
    columns = torch.stack([documents(20, 100, 8, 130, 13, dtype=dtype), documents(40, 90, 1, 70, 70, dtype=dtype)])
    check(machine.run, rows, columns, name)


def test_whole_vectors_of_ids(machine):
    check(machine.run, documents(30, 2, 40)[None], documents(20, 36, 16)[None])


def test_only_the_steps_that_meet_a_document_run():
    rows, alone = torch.ones(1, 128, dtype=torch.int32), documents(0, 64)[None]
    far_apart = documents(96, 32, 1120, 32, 70)[None] % 2 * 3 - 2
    taken = [counts(rows, columns, name="or the first")["Wgmma"] for columns in (alone, far_apart, alone + 1)]
    assert taken[0] == taken[1] > taken[2] == 0


@pytest.mark.parametrize(("multiprocessors", "draws"), [(1, 9), (2, 9), (9, 0)])
def test_each_tile_is_drawn_once(multiprocessors, draws):
    ids = torch.stack([documents(130, 130), documents(260), documents(1, 259)])
    assert counts(ids, ids[:, :40].clone(), multiprocessors=multiprocessors)["atomic"] <= draws


def test_the_producer_scans_alone():
    x, ids = meta(1024, 64, dtype=torch.float16), meta(4, 1024, dtype=torch.int32)
    compiled = product.compile(x, x, ids, ids, meta(4, 1024, 64), kept=CONDITIONS["equal"], target="sm_90a")
    producer, consumers = compiled.scheduled.split("\n  } else {\n")
    assert (producer.count("scans="), producer.count("= draw"), producer.count("= post")) == (2, 1, 3)
    assert (consumers.count("scans="), consumers.count("= draw"), consumers.count("= fetch")) == (0, 0, 3)
