"""`attn_implementation="wavegen"` against each model's eager attention, in f32 on the CPU."""

import inspect

import pytest
import torch
from tiny_models import assert_same, fine_tuned, generated, model_pair, tokens, training_step, transformers

import wavegen as wg
import wavegen.transformers as integration
from benchmarks.models import ModelCase

attend = transformers.AttentionInterface()["wavegen"]


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of `attention`."""
    calls, attention = [], integration.attention

    def recording(q, k, v, mask, bias, **options):
        calls.append(dict(k=k, mask=mask, bias=bias, **options))
        return attention(q, k, v, mask, bias, **options)

    monkeypatch.setattr(integration, "attention", recording)
    return calls


@pytest.mark.parametrize(
    "name, padding",
    [
        ("llama", None),
        ("llama", "left"),
        ("llama", "right"),
        ("mistral", "left"),
        ("gemma2", None),
        ("gpt_oss", None),
        ("llama4_text", "left"),
        ("doge", "left"),
        ("bert", "right"),
        ("modernbert", None),
    ],
)
def test_logits(name, padding, calls):
    (ours, eager), (ids, real) = model_pair(name), tokens(padding=padding)
    assert_same(ours(ids, real).logits[real == 1], eager(ids, real).logits[real == 1])
    assert len(calls) == 2


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_with_left_padding(name, cache):
    inputs = tokens(padding="left")
    assert_same(*(generated(model, *inputs, cache_implementation=cache) for model in model_pair(name)))


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("static", [False, True])
def test_prefill_in_chunks(name, static):
    (ours, eager), (ids, real) = model_pair(name), tokens(padding="left")
    cache = transformers.StaticCache(ours.config, 20) if static else transformers.DynamicCache(config=ours.config)
    chunks = [(0, 4), (4, 7), (7, 8), (8, 13)]
    logits = [ours(ids[:, start:end], real[:, :end], None, cache).logits for start, end in chunks]
    assert_same(torch.cat(logits, 1)[real == 1], eager(ids, real).logits[real == 1])


def test_cross_attention_and_position_bias():
    inputs, (targets, _) = tokens(padding="right"), tokens(7)
    assert_same(*(model(*inputs, decoder_input_ids=targets).logits for model in model_pair("t5")))


def test_a_decoder_made_bidirectional():
    ids, _ = tokens()
    assert_same(*(model(ids, is_causal=False).logits for model in model_pair("llama")))


def test_packed_sequences_stay_apart():
    (ours, eager), ids = model_pair("llama"), tokens()[0][:1]
    packed = dict(position_ids=torch.tensor([[*range(5), *range(8)]]), cu_seq_lens_q=torch.tensor([0, 5, 13]))
    apart = torch.cat([eager(part).logits for part in ids.split([5, 8], 1)], 1)
    assert_same(ours(ids, use_cache=False, **packed).logits, apart)
    with pytest.raises(wg.Error, match="cu_seq_lens_q.*use_cache=False"):
        ours(ids, use_cache=True, **packed)


def test_own_masks_replace_the_causal_one():
    (ours, eager), (ids, _) = model_pair("llama"), tokens()
    keep = (torch.rand(2, 1, 13, 13) < 0.5) | torch.eye(13, dtype=torch.bool)
    additive = torch.zeros(keep.shape).masked_fill(~keep, torch.finfo(torch.float32).min)
    assert_same(ours(ids, keep).logits, eager(ids, additive).logits)
    additive += torch.randn(keep.shape)
    assert_same(ours(ids, additive).logits, eager(ids, additive).logits)
    with pytest.raises(wg.Error, match="attention_mask is torch.int64"):
        ours(ids, keep.long())


@pytest.mark.parametrize(
    "name, builder",
    [("llama", "causal"), ("mistral", "sliding_window_causal"), ("mistral", "bidirectional_sliding_window")],
)
@pytest.mark.parametrize("slots", [None, 20])
def test_a_model_that_reads_its_mask_finds_the_eager_one(name, builder, slots):
    create, real = getattr(transformers.masking_utils, f"create_{builder}_mask"), tokens(padding="left")[1]
    cache = "cache" if "cache" in inspect.signature(create).parameters else "past_key_values"  # its older name
    ours, eager = (
        create(config, torch.empty(2, 13, 0), real, **{cache: slots and transformers.StaticCache(config, slots)})
        for config in (model.config for model in model_pair(name))
    )
    assert torch.equal(ours, eager) and ours.tolist() == eager.tolist()


def test_a_change_to_the_mask_counts():
    (ours, eager), (ids, _) = model_pair("llama"), tokens()
    masks = [
        transformers.masking_utils.create_causal_mask(model.config, torch.empty(2, 13, 0), None, None)
        for model in (ours, eager)
    ]
    masks[1] = masks[1].clone()
    for mask in masks:
        mask[0][..., :6] = 0
    assert_same(ours(ids, masks[0]).logits, eager(ids, masks[1]).logits)


def test_without_a_mask_the_flags_count():
    q, (k, v), layer = torch.randn(2, 4, 3, 16), torch.randn(2, 2, 2, 9, 16), torch.nn.Module()
    keep = torch.ones(3, 9, dtype=torch.bool).tril(6).triu(3)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, keep, enable_gqa=True)
    layer.is_causal = True
    assert_same(attend(layer, q, k, v, None, sliding_window=4)[0], expected.transpose(1, 2))


def test_a_row_with_no_key_gives_zeros():
    (ours, _), (ids, real), outputs = model_pair("llama"), tokens(padding="left"), []
    ours.model.layers[0].self_attn.register_forward_hook(lambda layer, inputs, output: outputs.append(output[0]))
    assert ours(ids, real).logits.isfinite().all()
    assert torch.equal(outputs[0].any(-1), real == 1)


@pytest.mark.parametrize("name, window", [("llama", (None, 0)), ("mistral", (4, 0))])
def test_no_mask_is_made_where_a_window_says_it_all(name, window, calls):
    (ours, _), (ids, real) = model_pair(name), tokens()
    generated(ours, ids, real, 2)
    generated(ours, ids, real, 1, cache_implementation="static", max_cache_len=20)
    assert [(call["mask"], call["bias"], call["window"]) for call in calls] == [(None, None, window)] * 6


def test_padding_is_one_mask_by_key_for_all_layers_and_heads_stay_grouped(calls):
    model_pair("llama")[0](*tokens(padding="left"))
    first, second = calls
    assert first["mask"] is second["mask"] and first["mask"].shape == (2, 1, 1, 13)
    assert first["mask"].frozen() is first["mask"]
    assert first["bias"] is None and first["k"].shape == (2, 2, 13, 16)


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_training(checkpointing):
    (ours, eager), inputs = model_pair("llama"), tokens(padding="left")
    if checkpointing:
        enable = getattr(ours, "activation_checkpointing_enable", ours.gradient_checkpointing_enable)  # its older name
        enable(checkpointing)
    with torch.enable_grad():
        assert_same(*(training_step(model, *inputs) for model in (ours, eager)))


def test_sinks_are_trained():
    inputs = tokens(padding="left")
    with torch.enable_grad():
        ours, eager = (
            training_step(model, *inputs) for model in model_pair("gpt_oss", layer_types=["full_attention"] * 2)
        )
    assert_same(ours, eager)
    assert ours["model.layers.0.self_attn.sinks"].abs().max() > 1e-3


def test_autocast(calls):
    (ours, eager), (ids, _) = model_pair("llama"), tokens()
    exact = eager(ids).logits
    with torch.autocast("cpu", torch.bfloat16):
        error, eager_error = ((model(ids).logits - exact).abs().max() for model in (ours, eager))
    assert error <= 2 * eager_error and calls[0]["k"].dtype == torch.bfloat16


def test_dropout_counts_in_training_only():
    (ours, eager), (ids, _) = model_pair("llama", attention_dropout=1.0), tokens()
    assert_same(ours(ids).logits, eager(ids).logits)
    assert_same(ours.train()(ids).logits, eager.train()(ids).logits)


@pytest.mark.parametrize("name", ["gpt2", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("bert", "t5"))])
def test_fine_tuning_with_the_default_dropout(name, calls):
    model = model_pair(name, **{"dropout_rate": 0.1} if name == "t5" else {})[0]
    with torch.enable_grad():
        losses = fine_tuned(model, *tokens(), steps=20, rate=3e-3)
    assert {call["dropout_p"] for call in calls} == {0.1} and losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("padding", [None, "left"])
def test_a_mask_that_moves_to_another_device_stays_a_mask(padding, calls):
    real, q = tokens(padding=padding)[1].bool(), torch.empty(2, 4, 13, 16, device="meta")
    mask = transformers.AttentionMaskInterface()["wavegen"](2, 13, 13, attention_mask=real)
    for moved in (mask.to("meta", non_blocking=True), mask.to(q)):
        attend(torch.nn.Module(), q, q, q, moved)
    first, second = calls
    assert first["mask"] is second["mask"] and (first["mask"] is None) == (padding is None)
    assert all(call["bias"] is None and call["window"] == (None, 0) for call in calls)


@pytest.mark.parametrize("name", ["output_attentions", "head_mask"])
def test_what_could_change_the_result_is_refused_by_name(name):
    with pytest.raises(wg.Error, match=name):
        model_pair("llama")[0](tokens()[0], **{name: True})


def _config(name, **settings):
    return transformers.AutoConfig.for_model(name, num_hidden_layers=1, **settings)


def _built(config, implementation):
    """With no memory behind it."""
    with torch.device("meta"):
        return transformers.AutoModel.from_config(config, attn_implementation=implementation)


def _is_refused(name):
    return pytest.raises(wg.Error, match=f"(?i){name}.* does not use Transformers' attention interface")


@pytest.mark.parametrize("name", ["bloom", "deberta", "xlnet", "git", "mamba"])
def test_a_model_that_never_calls_the_interface_is_refused(name):
    with _is_refused(name):
        _built(_config(name), "wavegen")
    if name != "git":  # whose vision tower does call it
        model = _built(_config(name), "eager")
        with _is_refused(name):
            model.set_attn_implementation("wavegen")
        assert model.config._attn_implementation == "eager"


def test_a_name_put_into_the_config_is_refused_at_the_mask():
    model = transformers.AutoModel.from_config(_config("bloom", vocab_size=50))
    model.config._attn_implementation = "wavegen"
    with _is_refused("bloom"):
        model(tokens()[0])


def test_each_part_of_a_composite_model_is_checked():
    def llava(vision, text):
        return transformers.LlavaConfig(vision_config=_config(vision), text_config=_config(text))

    by_part = {"text_config": "eager", "vision_config": "wavegen"}
    with _is_refused("deberta"):
        _built(llava("clip_vision_model", "deberta"), "wavegen")
    assert _built(llava("clip_vision_model", "deberta"), by_part).config.vision_config._attn_implementation == "wavegen"
    model = _built(llava("clip_vision_model", "deberta"), "eager")
    for request in ("wavegen", {"text_config": "wavegen"}):
        with _is_refused("deberta"):
            model.set_attn_implementation(request)
        assert model.config.vision_config._attn_implementation == "eager"
    model.set_attn_implementation(by_part)
    assert model.config.vision_config._attn_implementation == "wavegen"
    # A pooling head with attention of its own, and a tower with no attention.
    for parts in (("siglip_vision_model", "llama"), ("clip_vision_model", "mamba")):
        assert _built(llava(*parts), "wavegen").config.vision_config._attn_implementation == "wavegen"


def test_a_switch_that_transformers_would_skip_is_refused():
    in_a_notebook = type("Mine", (transformers.BertModel,), {"__module__": "a cell"})
    in_a_notebook._can_set_attn_implementation_cached_value = None
    with torch.device("meta"), pytest.raises(wg.Error, match="cannot switch the attention of a Mine"):
        in_a_notebook(_config("bert")).set_attn_implementation("wavegen")


@pytest.mark.parametrize("training", [False, True])
def test_the_benchmark_checks_what_it_times(training, monkeypatch):
    shape = model_pair("llama")[0].config.to_diff_dict()
    case = ModelCase(training, 2, 13, True, shape, "cpu", race=lambda contenders: [1.0, 2.0])
    with torch.enable_grad():
        case.warm()
        assert case.measure()[0].ratio == 2
        monkeypatch.setattr(integration, "attention", lambda q, k, v, *args, **options: q + (k + v).repeat(1, 2, 1, 1))
        with pytest.raises(ValueError, match="wrong result"):
            case.measure()


@pytest.mark.parametrize("padding", [None, "left"])
def test_torch_export(padding):
    ours, eager = model_pair("llama")
    ids, real = tokens(padding=padding)
    keywords = {"attention_mask": real, "use_cache": False}
    exported = torch.export.export(ours, (ids,), keywords)
    assert any(node.target is torch.ops.wavegen.attention.default for node in exported.graph.nodes)
    actual, expected = (model(ids, **keywords).logits for model in (exported.module(), eager))
    assert_same(actual[real.bool()], expected[real.bool()])
