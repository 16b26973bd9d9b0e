"""A pretrained model under wavegen and under eager attention, in f32 on the CPU. It is downloaded once."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from tiny_models import fine_tuned, generated, training_step, transformers

from wavegen.functional import attention

_NAMES = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
_PROMPTS = ["The capital of France is", "Once upon a time, in a small village by the sea, there"]
_CLOSE = dict(rtol=1e-4, atol=1e-3)

pytestmark = [
    pytest.mark.sweep,  # test_transformers.py checks the same on tiny models
    pytest.mark.skipif(torch.cuda.is_available(), reason="a machine with a GPU may have no network"),
]


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    """On a busy machine, torch's threads spend far longer waiting for each other than these small products take."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def pretrained():
    for name in _NAMES:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
            model = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, attn_implementation="wavegen"
            )
        except OSError:
            continue
        tokenizer.pad_token = tokenizer.eos_token
        for layer in model.modules():
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 0.0
        inputs = tokenizer(_PROMPTS, padding=True, return_tensors="pt")
        assert not inputs.attention_mask.all()
        return model, inputs.input_ids, inputs.attention_mask
    pytest.skip(f"neither of {_NAMES} can be downloaded")


def both(model, function):
    for name in ("wavegen", "eager"):
        model.set_attn_implementation(name)
        assert model.config._attn_implementation == name
        yield function()


@torch.no_grad()
def test_logits(pretrained):
    model, ids, real = pretrained
    torch.testing.assert_close(*both(model.eval(), lambda: model(ids, attention_mask=real).logits[real == 1]), **_CLOSE)


def test_greedy_generation_with_a_cache(pretrained):
    model, ids, real = pretrained
    ours, eager = both(model.eval(), lambda: generated(model, ids, real, 8))
    assert ours[0].tolist() == eager[0].tolist()
    torch.testing.assert_close(ours[1], eager[1], **_CLOSE)


def test_a_training_step(pretrained):
    model, ids, real = pretrained
    ours, eager = both(model, lambda: training_step(model, ids, real))
    assert ours.keys() == eager.keys()
    for name, expected in eager.items():
        assert (ours[name] - expected).abs().max() <= 1e-3 * expected.abs().max() + 1e-6, name


def test_the_example_in_the_manual(pretrained, capsys):
    if pretrained[0].name_or_path != _NAMES[0]:
        pytest.skip(f"needs {_NAMES[0]}")
    page = (Path(__file__).parents[1] / "docs/transformers.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name, head",
    [
        ("openai-community/gpt2", "CausalLM"),
        ("google-bert/bert-base-uncased", "MaskedLM"),
        ("google-t5/t5-small", "Seq2SeqLM"),
    ],
)
def test_fine_tuning_with_the_models_own_config(name, head):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name, attn_implementation="wavegen")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(_PROMPTS, padding=True, return_tensors="pt")
    with mock.patch("wavegen.transformers.attention", wraps=attention) as spy:
        losses = fine_tuned(model, inputs.input_ids, inputs.attention_mask, steps=6, rate=2e-4)
    assert {call.kwargs["dropout_p"] for call in spy.call_args_list} == {0.1}
    assert max(losses[-2:]) < 0.8 * losses[0], losses
