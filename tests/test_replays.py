"""A warm call of the library replays a tape, and must give what a first call does."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from library_calls import CALLS, Maker, arguments_of, assert_same, outcome

import wavegen as wg
from wavegen import functional as F
from wavegen.functional import _op
from wavegen.language.kernel import Kernel

pytestmark = pytest.mark.thinned

LENGTH = 21


def unreplayed(function, args):
    with mock.patch.object(_op, "_tape_key", lambda args: None):
        return outcome(function, args)


@pytest.mark.parametrize("name", CALLS)
def test_other_tensors_of_the_same_geometry(hardware, name):
    call, called = CALLS[name], []
    outcome(call.function, arguments_of(call, hardware.device, LENGTH))
    args, launch = arguments_of(call, hardware.device, LENGTH), Kernel.__call__

    def counted(kernel, *args, **constants):
        called.append(kernel.__name__)
        launch(kernel, *args, **constants)

    with mock.patch.object(Kernel, "__call__", counted):
        replayed = outcome(call.function, args)
    assert_same(replayed, unreplayed(call.function, args))
    # A BlockMask's summary and top-k's tables are made anew.
    assert name == "topk_attention" or set(called) <= {"flag_granules", "list_live_tiles"}


def test_a_bare_masks_summary_is_replayed_from_its_new_elements(hardware):
    q, k, v, mask, _ = (x.detach() for x in arguments_of(CALLS["mask and bias"], hardware.device, 300))
    F.attention(q, k, v, mask)
    for share in (0, 0.5, 1):
        mask = (torch.rand(mask.shape) < share).to(mask.device)
        with mock.patch.object(Kernel, "__call__", side_effect=AssertionError):
            replayed = F.attention(q, k, v, mask)
        assert_same((replayed,), unreplayed(F.attention, (q, k, v, mask)))


def test_arguments_that_were_one_tensor_at_first(hardware):
    a, b = (Maker(hardware.device)(48, 48) for _ in range(2))
    F.matmul(a, a)
    assert_same((F.matmul(a, b),), unreplayed(F.matmul, (a, b)))
    assert_same((F.matmul(b, b),), unreplayed(F.matmul, (b, b)))


def test_a_call_that_autograd_must_see_is_not_replayed():
    x = torch.randn(5, LENGTH, requires_grad=True)
    with torch.no_grad():
        F.softmax(x)
    assert F.softmax(x).requires_grad and F.softmax(x).requires_grad


def test_an_argument_that_torch_must_copy_first(hardware):
    for _ in range(2):
        x = Maker(hardware.device)(3, 5, 7).permute(1, 0, 2)
        assert_same(F.softmax(x), x.float().softmax(-1).to(x.dtype))


def test_another_alignment_or_stride(hardware):
    rows = Maker(hardware.device)(5, 64)
    for x in (rows[:, :32], rows[:, 1:33], rows[:, ::2], rows[:, 32:]):
        assert_same(F.softmax(x), x.float().softmax(-1).to(x.dtype))


def test_a_mask_in_either_form_and_after_a_change(hardware):
    call = CALLS["mask and bias"]
    q, k, v, mask, bias = (x.detach() for x in arguments_of(call, hardware.device, LENGTH))
    summary = F.BlockMask(mask)
    for form in (summary, mask, summary):
        assert_same(call.function(q, k, v, form, bias), unreplayed(call.function, (q, k, v, mask, bias)))
        mask.copy_(torch.rand(mask.shape) < (0.5 if form is mask else 0))


def test_a_tape_holds_no_tensor_alive(hardware):
    call = CALLS["mask and bias"]
    args = arguments_of(call, hardware.device, LENGTH + 1)
    alive = [weakref.ref(x) for x in (*args, *outcome(call.function, args))]
    del args
    gc.collect()
    assert [each() for each in alive] == [None] * len(alive)


@pytest.mark.parametrize("offset", [0, 8])
def test_a_warm_call_still_refuses_freed_memory(offset):
    x = Maker("cpu")(offset + 5, LENGTH)[offset:]
    F.softmax(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(wg.Error, match="has no memory"):
        F.softmax(x)
