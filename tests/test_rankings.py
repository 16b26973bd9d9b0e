"""`wg.argmax`, `wg.argmin` and `wg.topk`."""

import pytest
import torch
from support import assert_equal, blank, meta, refused, whole_numbers

import wavegen as wg

M, N, K, D, Twin = wg.dims("M N K D Twin")


def with_ties_and_extremes(rows, length):
    x = whole_numbers(rows, length, low=-length // 8 - 1, high=1)
    x[0], x[1] = -torch.inf, torch.inf
    x[2, length // 2] = x[2, -1] = torch.nan
    x[3, length // 3], x[3, length // 2], x[3, 0] = -0.0, 0.0, -1
    return x


def positions(*shape):
    return blank(*shape, dtype=torch.int64)


@wg.kernel(grid={M: 2})
def extremes(x: wg.Memory[M, N], highest: wg.Memory[M], lowest: wg.Memory[M]):
    wg.write(wg.argmax(wg.read(x), dim=N), highest)
    wg.write(wg.argmin(wg.read(x), dim=N), lowest)


@pytest.mark.thinned
@pytest.mark.parametrize("length, dtype", [(1500, torch.float32), (37, torch.bfloat16), (64, torch.int64)], ids=str)
def test_the_first_wins_a_tie_and_nan_wins(machine, length, dtype):
    x = with_ties_and_extremes(7, length)
    x = x.to(dtype) if dtype.is_floating_point else x.nan_to_num(0, 1, -1).long() << 33
    highest, lowest = positions(7), positions(7)
    machine.run(extremes, x, highest, lowest)
    assert_equal(highest, x.argmax(1))
    assert_equal(lowest, x.argmin(1))


def test_nothing_is_at_minus_one():
    highest, lowest = positions(3), positions(3)
    extremes(torch.empty(3, 0), highest, lowest)
    assert_equal(torch.stack([highest, lowest]), -1)


@pytest.mark.thinned
@pytest.mark.parametrize("tile", [1, 32])
def test_a_loop_carries_the_pair_past_invalid_positions(machine, tile):
    @wg.kernel(grid={M: 4}, loop={N: tile})
    def best(x: wg.Memory[M, N], valid: wg.Memory[M, N], values: wg.Memory[M], places: wg.Memory[M]):
        @wg.iterate(N, init=(-torch.inf, -1), where=lambda: wg.read(valid))
        def pair(value, position):
            return wg.argmax(wg.read(x), (value, position), dim=N)

        wg.write(pair[0], values)
        wg.write(pair[1], places)

    x, valid, values, places = with_ties_and_extremes(6, 70), torch.rand(6, 70) < 0.5, blank(6), positions(6)
    valid[:, :3], valid[5], valid[2, -1] = False, False, True
    machine.run(best, x, valid, values, places)
    assert_equal(values, x.where(valid, -torch.inf).amax(1))
    assert_equal(places[:5], [int(kept.nonzero()[row[kept].argmax()]) for row, kept in zip(x[:5], valid)])
    assert places[5] == -1


@pytest.mark.thinned
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("group, tile", [(8, 64), (32, 32)])
def test_the_best_of_each_group_of_a_grid_dim(machine, group, tile, masked):
    @wg.kernel(grid={M: 4, N: tile})
    def in_groups(x: wg.Memory[M, N], out: wg.Memory[M, N / group]):
        @wg.when((wg.index(N) % 3 > 0) if masked else True)
        def _():
            wg.write(wg.argmax(wg.read(x), dim=N % group), out)

    x, out = with_ties_and_extremes(6, 75), positions(6, -(-75 // group))
    machine.run(in_groups, x, out)
    for number, places in enumerate(torch.arange(75).split(group)):
        places = places[places % 3 > 0] if masked else places
        assert_equal(out[:, number], places[x[:, places].argmax(1)])


@pytest.mark.thinned
def test_the_best_group_among_those_with_a_valid_element(machine):
    @wg.kernel(grid={M: 4}, loop={N: 32})
    def best_group(x: wg.Memory[M, N / 4], valid: wg.Memory[M, N], out: wg.Memory[M]):
        @wg.iterate(N, init=(torch.inf, -1), where=lambda: wg.read(valid))
        def best(*pair):
            return wg.argmin(wg.read(x), pair, dim=N / 4)

        wg.write(best[1], out)

    x, valid, out = whole_numbers(5, 20), torch.rand(5, 80) < 0.2, positions(5)
    machine.run(best_group, x, valid, out)
    assert_equal(out, x.where(valid.view(5, 20, 4).any(2), 100).argmin(1))


@pytest.mark.thinned
def test_nearest_centroids(machine):
    @wg.kernel(grid={M: 128}, loop={N: 64})
    def nearest(points: wg.Memory[M, D], centroids: wg.Memory[N, D], lengths: wg.Memory[N], out: wg.Memory[M]):
        @wg.iterate(N, init=(torch.inf, 0))
        def best(*pair):
            return wg.argmin(wg.read(lengths) - 2 * wg.mma(wg.read(points), wg.read(centroids), dim=D), pair, dim=N)

        wg.write(best[1], out)

    points, centroids = (whole_numbers(count, 16, dtype=torch.float16, low=-1, high=2) for count in (130, 150))
    machine.run(nearest, points, centroids, centroids.float().square().sum(1), out := positions(130))
    assert_equal(out, (points[:, None] - centroids).float().square().sum(2).argmin(1))


@wg.kernel(grid={M: 2})
def top(x: wg.Memory[M, N], values: wg.Memory[M, K], places: wg.Memory[M, K]):
    best = wg.topk(wg.read(x), dim=N, into=K)
    wg.write(best[0], values)
    wg.write(best[1], places)


@pytest.mark.thinned
@pytest.mark.parametrize("length, count", [(1100, 3), (21, 21), (600, 150), (64, 8)])
def test_topk_is_the_start_of_a_stable_sort(machine, length, count):
    x, values, places = with_ties_and_extremes(5, length), blank(5, count), positions(5, count)
    machine.run(top, x, values, places)
    expected = x.sort(dim=1, descending=True, stable=True)
    assert_equal(values, expected.values[:, :count])
    assert_equal(places, expected.indices[:, :count])


@pytest.mark.thinned
@pytest.mark.parametrize("count", [6, 70])
def test_topk_of_too_few_valid_elements_ends_in_nothing(machine, count):
    @wg.kernel()
    def masked(x: wg.Memory[N], valid: wg.Memory[N], values: wg.Memory[K], places: wg.Memory[K]):
        @wg.when(wg.read(valid))
        def _():
            best = wg.topk(wg.read(x), dim=N, into=K)
            wg.atomic_add(best[0], values)
            wg.atomic_add(best[1], places)

    x, valid = torch.full([70], 100, dtype=torch.int8), torch.zeros(70, dtype=torch.bool)
    x[[3, 9, 30, 31]], valid[[3, 9, 30, 31]] = torch.tensor([-128, 5, -128, 7], dtype=torch.int8), True
    values, places = torch.zeros(2, count, dtype=torch.int32)
    machine.run(masked, x, valid, values, places)
    assert_equal(values, [7, 5] + [-128] * (count - 2))
    assert_equal(places, [31, 9, 3, 30] + [-1] * (count - 4))


BAD_RANKINGS = {
    "M is split into tiles": lambda x: wg.topk(x, dim=M, into=K)[0],
    "wg.topk needs a whole dim": lambda x: wg.topk(x, dim=N, into=M)[0],
    "cannot fill K, of size 5, from N, of size 4": lambda x: wg.topk(x, dim=N, into=K)[0],
    "the value or a condition has it": lambda x: wg.topk(x + wg.index(K), dim=N, into=K)[0],
    "name the dim to rank": lambda x: wg.topk(x, dim=N)[0],
    "M is a grid dim": lambda x: wg.argmax(x, dim=M),
    "a twin of grid dim M": lambda x: wg.argmin(wg.rename(wg.index(M), {M: Twin}), dim=Twin),
    "is a pair": lambda x: wg.argmax(x, 0.0, dim=N),
    "must be an integer": lambda x: wg.argmax(x, (0.0, 0.0), dim=N)[0],
    "counts once": lambda x: wg.argmax(x, (x, 0), dim=N)[0],
    "name the dim to reduce": lambda x: wg.argmin(x),
}


@pytest.mark.parametrize("pattern", BAD_RANKINGS)
def test_bad_rankings_are_refused(pattern):
    @wg.kernel(grid={M: 8})
    def wrong(x: wg.Memory[M, N], out: wg.Memory[M, K]):
        wg.write(BAD_RANKINGS[pattern](wg.read(x)), out)

    with refused(pattern, "lambda x: wg."):
        wrong.compile(meta(4, 4), meta(4, 5), target="cpu")


def test_a_long_row_is_ranked_in_chunks():
    """As the manual has it. The 50 results are padded to 56, which no vector's lanes divide."""
    Chunk, V = wg.dims("Chunk V")

    @wg.kernel(grid={M: 1, Chunk: 1})
    def rank_chunks(x: wg.Memory[M, V], length: wg.Size[N], best: wg.Memory[M, Chunk, K], at: wg.Memory[M, Chunk, K]):
        v = (first := wg.index(Chunk) * wg.size(N)) + wg.index(N)
        values, places = wg.topk(wg.where(v < wg.size(V), wg.read(x, at={V: v}), -torch.inf), dim=N, into=K)
        wg.write(values, best)
        wg.write(first + places, at)

    x, best, at = whole_numbers(1, 1100, low=-99, high=0).half(), blank(1, 2, 50), positions(1, 2, 50)
    with wg.simulate("sm_90a"):
        rank_chunks(x, 1024, best, at)
    order = best.flatten(1).sort(descending=True, stable=True).indices[:, :50]
    assert_equal(at.flatten(1).gather(1, order), x.sort(descending=True, stable=True).indices[:, :50])
    assert "spill" not in rank_chunks.compile(x, 16384, best, at, target="sm_90a").remarks
