"""Laws of the layout algebra, on random layouts, MMA plans and buffers."""

import itertools
import math
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from wavegen.ir import Tile, f16, f32, i64
from wavegen.ir.builder import Builder
from wavegen.layout.buffer import Buffer
from wavegen.layout.coalesced import coalesced_layout
from wavegen.layout.conversion import partial_layout
from wavegen.layout.layout import Digit, Layout
from wavegen.layout.mma_plan import Orientation, plan_mma
from wavegen.lowering.shared import address
from wavegen.targets import TARGETS

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
LANES, WAVES = 8, 6


def positions(digits, lane, wave):
    """What a thread holds along one dim, in register order: the definition of a layout, digit by digit."""
    held = [0]
    for digit in digits:
        own = {"lane": lane, "wave": wave}.get(digit.owner)
        values = range(digit.size) if own is None else [own // digit.stride % digit.size]
        held = [upper * digit.size + value for upper in held for value in values]
    return held


def holders(layout, lanes, waves):
    """How many registers of the workgroup hold each element."""
    return Counter(
        element
        for lane, wave in itertools.product(range(lanes), range(waves))
        for element in itertools.product(*(positions(digits, lane, wave) for digits in layout.digits))
    )


def assert_covers_evenly(layout, shape, lanes, waves):
    counts, copies = holders(layout, lanes, waves), lanes * waves // (layout.owners("lane") * layout.owners("wave"))
    assert counts == dict.fromkeys(itertools.product(*(range(shape[dim]) for dim in layout.dims)), copies)


def assert_fragments_tile_the_box(layout):
    registers = [place for fragment in layout.fragments for place in fragment]
    assert sorted(registers) == list(itertools.product(*map(range, layout.box)))


@st.composite
def digit_lists(draw):
    """Unmerged digits for each dim. Lane and wave digits that are left out make copies."""
    owned = [Digit(2, "lane", 1), Digit(2, "lane", 2), Digit(2, "lane", 4), Digit(3, "wave", 1), Digit(2, "wave", 3)]
    registers = draw(st.lists(st.builds(Digit, st.integers(1, 3)), max_size=4))
    digits = {dim: [] for dim in "ABC"[: draw(st.integers(1, 3))]}
    for digit in draw(st.permutations(owned + registers)):
        digits.get(draw(st.sampled_from([*digits, *digits, None])), []).append(digit)
    return digits


@st.composite
def layouts(draw):
    digits = draw(digit_lists())
    box = dict(zip(sorted(digits), Layout.of(digits).box))
    order = draw(st.permutations(sorted(digits)))
    return Layout.of(digits, [(dim, math.gcd(box[dim], draw(st.integers(1, 6)))) for dim in order])


threads = st.tuples(st.integers(0, LANES - 1), st.integers(0, WAVES - 1))


@seeded
@given(layouts())
def test_every_element_has_the_same_number_of_owners(layout):
    assert_covers_evenly(layout, layout.tile(f32).shape, LANES, WAVES)
    assert_fragments_tile_the_box(layout)


@seeded
@given(digit_lists(), threads)
def test_merging_digits_moves_no_element(digits, thread):
    layout = Layout.of(digits)
    assert Layout.of(dict(zip(layout.dims, layout.digits))) == layout
    for dim in digits:
        assert positions(layout[dim], *thread) == positions(digits[dim], *thread)


@seeded
@given(digit_lists(), st.data())
def test_layouts_are_equal_just_when_they_place_elements_alike(digits, data):
    ours = digits["A"]
    theirs = data.draw(st.permutations(ours))
    everyone = itertools.product(range(LANES), range(WAVES))
    alike = all(positions(ours, *thread) == positions(theirs, *thread) for thread in everyone)
    assert (Layout.of({"A": ours}) == Layout.of({"A": theirs})) == alike


@seeded
@given(layouts(), threads)
def test_offsets_and_runs_describe_a_threads_registers(layout, thread):
    for dim in layout.dims:
        held, run = positions(layout[dim], *thread), layout.run(dim)
        assert [held[0] + offset for offset in layout.offsets(dim)] == held
        assert all(position == held[place - place % run] + place % run for place, position in enumerate(held))


@seeded
@given(layouts(), st.data())
def test_a_restricted_layout_broadcasts_without_moving(layout, data):
    some = data.draw(st.sets(st.sampled_from(layout.dims), min_size=1))
    fewer, restricted = data.draw(st.sets(st.sampled_from(sorted(some)))), layout.restrict(some)
    assert layout.restrict(layout.dims) == layout
    assert restricted.restrict(fewer) == layout.restrict(fewer)
    assert layout.tile(f32).covers(restricted.tile(f32))
    assert_covers_evenly(restricted, layout.tile(f32).shape, LANES, WAVES)
    assert_fragments_tile_the_box(restricted)


@seeded
@given(layouts(), st.permutations("ABCD"))
def test_renaming_can_be_undone_and_commutes_with_restriction(layout, letters):
    names = dict(zip("ABC", letters))
    renamed = layout.rename(names)
    assert renamed.rename({new: old for old, new in names.items()}) == layout
    assert renamed.restrict([names["A"]]) == layout.restrict("A").rename(names)
    assert all(renamed[names[dim]] == layout[dim] for dim in layout.dims)


@seeded
@given(layouts(), st.sampled_from([("wave",), ("lane", "wave")]))
def test_a_partial_reduction_has_one_part_for_each_owner_left(layout, kept):
    partial = partial_layout(layout, "A", kept)
    assert partial.extent("A") == math.prod(layout.restrict("A").owners(owner) for owner in kept)
    assert partial.restrict(layout.dims[1:]) == layout.restrict(layout.dims[1:])
    assert_covers_evenly(partial, partial.tile(f32).shape, LANES, WAVES)


@seeded
@given(
    st.dictionaries(st.sampled_from("BC"), st.sampled_from([1, 2, 3, 8, 12])),
    st.sampled_from([1, 2, 5, 8, 24, 64, 96]),
    st.sampled_from([1, 2, 4, 8]),
    st.sampled_from([32, 64]),
    st.sampled_from([1, 2, 3, 4, 8]),
)
def test_a_coalesced_layout_gives_neighbours_to_neighbouring_lanes(others, length, run, lanes, waves):
    shape = others | {"A": length}
    layout, vector = coalesced_layout(shape, "A", run, lanes, waves), math.gcd(length, run)
    assert_covers_evenly(layout, shape, lanes, waves)
    assert_fragments_tile_the_box(layout)
    assert layout.run("A") % vector == 0
    sharing = math.gcd(length // vector, lanes)
    assert [positions(layout["A"], lane, 0)[0] for lane in range(sharing)] == list(range(0, sharing * vector, vector))


tiles = st.sampled_from([16, 32, 48, 64, 96, 128])
gpus = st.sampled_from([target for target in TARGETS.values() if target.atoms])
wave_counts = st.sampled_from([1, 2, 3, 4, 8, 12])


def dense_atoms(target):
    return tuple(atom for atom in target.atoms if f16 in atom.dtypes and not atom.metadata)


@seeded
@given(gpus, tiles, tiles, st.sampled_from([16, 32, 48]), wave_counts, st.sampled_from([("M",), ("M", "N")]))
def test_an_mma_plan_gives_each_wave_the_operands_of_its_results(target, m, n, k, waves, grid):
    extents = {"M": m, "N": n, "K": k}
    plan = plan_mma(Orientation("M", "N", "K", dense_atoms(target)), extents, waves, target, grid)

    def held(layout, dim, wave):
        return {position for lane in range(target.lanes) for position in positions(layout[dim], lane, wave)}

    assert len(plan.result.fragments[0]) * target.lanes * plan.atom.waves == plan.atom.m * plan.width
    for layout in filter(None, (plan.result, plan.left, plan.right)):
        assert_covers_evenly(layout, extents, target.lanes, waves)
        assert_fragments_tile_the_box(layout)
        for dim, wave in itertools.product(layout.dims, range(waves)):
            assert held(layout, dim, wave) == (set(range(k)) if dim == "K" else held(plan.result, dim, wave))


@seeded
@given(gpus, st.sampled_from([1, 2, 4, 8]), st.integers(1, 2), st.sampled_from([32, 64, 96]), st.sampled_from([32, 64]))
def test_a_result_feeds_the_next_mma_from_registers(target, waves, repeats, n, e):
    extents = {"M": target.atoms[-1].m * 2 * waves * repeats, "N": n, "D": 64, "E": e}
    first = plan_mma(Orientation("M", "N", "D", dense_atoms(target)), extents, waves, target, ("M",))
    second = plan_mma(Orientation("M", "E", "N", dense_atoms(target)), extents, waves, target, ("M",))
    assert first.result.digits == second.left.digits


class Folder(Builder):
    """Stands in for the machine's builder: with constant inputs, an address folds to a number."""

    def start_of(self, buffer):
        return 0

    def offset(self, buffer, stage, place, offsets):
        value, shift = address(self, buffer, self.constant(stage), list(map(self.constant, place)), offsets)
        return value.constant + shift


@st.composite
def buffers(draw):
    shape = {"A": draw(st.sampled_from([1, 3, 8, 12, 16])), "B": draw(st.sampled_from([2, 8, 16, 24, 48, 64, 96]))}
    tile = Tile.shaped(draw(st.sampled_from([f16, f32, i64])), shape)
    if draw(st.booleans()):
        return Buffer.holding("plain", tile, "B", math.gcd(shape["B"], draw(st.sampled_from([0, 8, 16]))), stages=2)
    return Buffer.swizzled("swizzled", tile, "B", draw(st.sampled_from([0, 16, 32])), stages=2)


@seeded
@given(buffers())
def test_a_buffers_addresses_are_a_bijection(buffer):
    folder, places = Folder(), list(itertools.product(*map(range, buffer.extents)))
    offsets = sorted(folder.offset(buffer, 1, place, (0, 0)) for place in places)
    assert offsets == list(range(buffer.stage_bytes, buffer.stage_bytes + buffer.tile_bytes, buffer.dtype.bytes))


@seeded
@given(buffers(), st.data())
def test_an_address_is_the_same_however_it_is_split(buffer, data):
    element = [data.draw(st.integers(0, extent - 1)) for extent in buffer.extents]
    offsets = [data.draw(st.integers(0, position)) for position in element]
    folder, place = Folder(), [position - offset for position, offset in zip(element, offsets)]
    assert folder.offset(buffer, 0, place, offsets) == folder.offset(buffer, 0, element, (0, 0))


@seeded
@given(st.sampled_from([f16, f32, i64]), st.sampled_from([16, 32, 48, 64, 96]), st.data())
def test_a_swizzle_spreads_eight_rows_over_all_banks(dtype, length, data):
    buffer = Buffer.swizzled("swizzled", Tile.shaped(dtype, {"A": 8, "B": length}), "B")
    folder, column = Folder(), data.draw(st.integers(0, length - 1))
    assert {folder.offset(buffer, 0, (row, column), (0, 0)) % 128 // 16 for row in range(8)} == set(range(8))
