"""Small random Transformers models, each beside a copy with eager attention."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.17")

import wavegen.transformers  # noqa: E402, F401

# One head dim for all, so that the models share their kernels. Large weights make attention far from uniform.
_DECODER = dict(
    vocab_size=50,
    hidden_size=64,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    initializer_range=0.15,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=None,
)
_EXPERTS = dict(num_local_experts=2, num_experts_per_tok=2, experts_implementation="eager")
_PLAIN = dict(vocab_size=50, hidden_size=64, num_hidden_layers=2, num_attention_heads=4, initializer_range=0.15)
_T5 = dict(dropout_rate=0.0, decoder_start_token_id=0)
_MODELS = {
    "llama": ("CausalLM", _DECODER),
    "mistral": ("CausalLM", _DECODER | dict(sliding_window=5)),
    "gemma2": ("CausalLM", _DECODER | dict(sliding_window=5, attn_logit_softcapping=0.5, query_pre_attn_scalar=9)),
    "gpt_oss": ("CausalLM", _DECODER | _EXPERTS | dict(sliding_window=5)),  # sinks
    "llama4_text": ("CausalLM", _DECODER | _EXPERTS | dict(attention_chunk_size=5, intermediate_size_mlp=32)),
    "doge": ("CausalLM", _DECODER),  # computes with its mask
    "gpt2": ("CausalLM", _PLAIN | dict(bos_token_id=1, eos_token_id=1)),
    "bert": ("MaskedLM", _PLAIN | dict(intermediate_size=32)),
    "modernbert": ("MaskedLM", _PLAIN | dict(intermediate_size=32, local_attention=6, pad_token_id=0)),
    "t5": ("Seq2SeqLM", dict(vocab_size=50, d_model=64, d_kv=16, d_ff=32, num_layers=1, num_heads=4) | _T5),
}


def model_pair(name, **changes):
    head, settings = _MODELS[name]
    build = getattr(transformers, f"AutoModelFor{head}").from_config
    config = transformers.AutoConfig.for_model(name, **settings | changes)
    ours, eager = (build(copy.deepcopy(config), attn_implementation=kind).eval() for kind in ("wavegen", "eager"))
    eager.load_state_dict(ours.state_dict())
    return ours, eager


def tokens(length=13, padding=None, device="cpu"):
    """A batch of two, the first of which has 3 positions of padding on that side."""
    ids, real = torch.randint(2, 50, (2, length)), torch.ones(2, length, dtype=torch.long)
    if padding:
        real[0, slice(3) if padding == "left" else slice(-3, None)] = 0
    return ids.to(device), real.to(device)


def training_step(model, ids, real, **inputs):
    """The loss and every gradient. No label is padding, or is predicted from padding."""
    labels = ids.masked_fill((real * real.roll(1, 1)) == 0, -100)
    model.train().zero_grad()
    loss = model(input_ids=ids, attention_mask=real, labels=labels, **inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def fine_tuned(model, ids, real, steps, rate):
    """The loss before each step on one batch."""
    optimiser, losses = torch.optim.Adam(model.parameters(), rate), []
    for _ in range(steps):
        losses.append(training_step(model, ids, real)["loss"].item())
        optimiser.step()
    return losses


def generated(model, ids, real, count=4, **options):
    """Greedy tokens, and the logits behind each."""
    result = model.generate(
        ids,
        attention_mask=real,
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return result.sequences, torch.stack(result.logits)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
