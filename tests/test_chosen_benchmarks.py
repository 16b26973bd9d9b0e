"""The benchmarks of the compiler's own tiles, at small sizes, under the checks that precede their timing."""

from functools import partial

import pytest
import torch

import wavegen as wg
from benchmarks import chosen, everyday, few_tiles
from benchmarks.attention import CPU_CASE
from benchmarks.case import check
from wavegen.functional import softmax

pytestmark = pytest.mark.sweep


@pytest.mark.parametrize("machine", ["sm_90a"], indirect=True)
@pytest.mark.parametrize("case", everyday.CASES, ids=lambda case: case.name.partition(",")[0])
def test_each_everyday_kernel_is_right_with_open_tiles(case, machine):
    ours, hand = chosen.against_hand(case.name, partial(case.build, "cpu", True)).contenders()
    assert len(ours.args[0]) == len(hand.args[0]) > 0
    assert all(set(call.func._schedule.tiles.values()) <= {1} for call in ours.args[0])


def test_a_backward_pass_is_recorded_and_both_sides_run():
    case = chosen.replace(CPU_CASE, inputs=lambda: list(torch.randn(3, 1, 2, 40, 16)))
    ours, hand = chosen.against_hand("backward", partial(chosen._backward, case)).contenders()
    assert [call.func.__name__ for call in hand.args[0]] == ["row_deltas", "query_gradients", "key_gradients"]
    ours(), hand()


def test_a_call_that_has_a_tape_is_recorded_too():
    x = torch.randn(4, 64)
    case = chosen.replace(CPU_CASE, inputs=lambda: [x], ours=softmax, reference=lambda x: x.softmax(-1))
    softmax(x)
    ours, hand = chosen.against_hand("softmax", partial(chosen._forward, case)).contenders()
    assert len(ours.args[0]) == len(hand.args[0]) == 1


def test_no_hand_picked_side_is_left_to_the_compiler():
    named = {start for start in chosen._HAND_PICKED for case in chosen.HAND_CASES if case.name.startswith(start)}
    assert named == set(chosen._HAND_PICKED) and len(chosen.TUNED_CASES) == 60


def test_the_tuned_cases_match_their_references():
    chosen.product(40, 72, 64, wg.autotune(chosen.example_gemm, []), "cpu", 8).check()
    chosen.attend(2, 40, 16, True, chosen.example_attention, "cpu", 0).check()


@pytest.mark.parametrize("case", few_tiles.CASES, ids=lambda case: case.name)
def test_each_case_with_few_tiles_matches_its_reference(case):
    inputs = case.inputs("cpu", True)
    with wg.simulate("sm_90a") as simulation:
        simulation.multiprocessors = 132
        result = case.ours(*inputs)
    check(result, case.reference, inputs)
