"""Small random models in bf16 on a GPU. Nothing here is downloaded."""

import copy

import pytest
import torch
from support import needs_driver
from tiny_models import assert_same, generated, model_pair, tokens, training_step, transformers

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


def three(name, **changes):
    """Ours and eager in bf16, and eager in f32 with the same weights."""
    ours, eager = (model.to(DEVICE, torch.bfloat16) for model in model_pair(name, head_dim=64, **changes))
    return ours, eager, copy.deepcopy(eager).float()


def assert_as_accurate(ours, eager, exact):
    """Both carry the rounding of the whole model, so the two errors are like draws from one distribution."""
    error, eager_error = ours.float() - exact, eager.float() - exact
    assert error.abs().max() <= 3 * eager_error.abs().max() + 2**-7 * exact.abs().max()
    assert error.norm() <= 2 * eager_error.norm() + 2**-7 * exact.norm()


@torch.no_grad()
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("padding", [None, "left"])
def test_logits(name, padding):
    ids, real = tokens(150, padding, DEVICE)
    assert_as_accurate(*(model(ids, real).logits[real == 1] for model in three(name)))


@torch.no_grad()
@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_decoding_from_a_long_cache(padding, cache):
    (ours, *references), (ids, real) = three("llama"), tokens(600, padding, DEVICE)
    text, logits = generated(ours, ids, real, cache_implementation=cache, disable_compile=True)
    real = torch.nn.functional.pad(real, (0, 3), value=1)
    positions = (real.cumsum(1) - 1).clamp(min=0)
    expected = (model(text[:, :-1], real, position_ids=positions).logits[:, -4:] for model in references)
    assert_as_accurate(logits.transpose(0, 1), *expected)


@pytest.mark.parametrize("padding", [None, "left"])
def test_training(padding):
    inputs = tokens(150, padding, DEVICE)
    ours, eager, exact = (training_step(model, *inputs) for model in three("llama"))
    for name in exact:
        assert_as_accurate(ours[name], eager[name], exact[name])


@torch.no_grad()
def test_f32_with_and_without_autocast():
    (ours, eager), (ids, _) = (
        (model.to(DEVICE) for model in model_pair("llama", head_dim=64)),
        tokens(150, device=DEVICE),
    )
    with torch.autocast(DEVICE, torch.bfloat16):
        logits = ours(ids).logits, eager(ids).logits
    assert_as_accurate(*logits, eager(ids).logits)
    assert_same(ours(ids).logits, eager(ids).logits)


def test_a_causal_call_does_not_wait_for_the_device():
    needs_driver()
    q = torch.randn(2, 4, 150, 64, device=DEVICE, dtype=torch.bfloat16)

    def call():
        mask = transformers.AttentionMaskInterface()["wavegen"](2, 150, 150, dtype=q.dtype, device=q.device)
        return transformers.AttentionInterface()["wavegen"](torch.nn.Module(), q, q, q, mask.to(q.device))[0]

    expected = call()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(actual, expected)
