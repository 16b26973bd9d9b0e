"""The library among torch's tools. Eager calls, which other tests hold to float64, are the reference here."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy
import pytest
import torch
from library_calls import CALLS, DIM, Maker, arguments_of, assert_same, outcome
from support import needs_driver
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import wavegen as wg
from wavegen import functional as F
from wavegen.nn import SparseLinear

each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
LENGTHS = (19, 23, 30)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


class SeenOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "wavegen":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@each_call
def test_opcheck(hardware, call):
    with SeenOps() as seen:
        outcome(call.function, arguments_of(call, hardware.device, LENGTHS[0]))
    assert seen.calls
    checks = ["test_schema", "test_faketensor", "test_autograd_registration"]
    for op, args in seen.calls:
        if op._opname.endswith("_backward"):  # it has no gradient of its own
            torch.library.opcheck(op, [x.detach() if torch.is_tensor(x) else x for x in args], test_utils=checks)
        else:
            torch.library.opcheck(op, args, rtol=2**-7, atol=1e-5)


@pytest.mark.sweep
@each_call
def test_one_compiled_graph_serves_every_length(hardware, call):
    compiled = torch.compile(call.function, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in LENGTHS:
        args = arguments_of(call, hardware.device, length)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same(outcome(compiled, args), outcome(call.function, args))


def _layer(q, k, v, mask, bias):
    out, lse = F.attention(q, k, v, mask, bias, return_lse=True)
    return out, lse


def test_inductor(hardware):
    compiled = torch.compile(_layer, fullgraph=True, dynamic=True)
    for length in LENGTHS[:2]:
        args = arguments_of(CALLS["mask and bias"], hardware.device, length)
        assert_same(outcome(compiled, args), outcome(_layer, args))


def test_compiled_code_sees_any_change_to_a_block_mask(hardware):
    q, k, v, mask, bias = arguments_of(CALLS["mask and bias"], hardware.device, LENGTHS[0])
    args, compiled = (q, k, v, F.BlockMask(mask), bias), torch.compile(_layer, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert_same(outcome(compiled, args), outcome(_layer, (q, k, v, mask.clone(), bias)))
        mask.data.fill_(False)


def test_a_block_mask_made_in_compiled_code(hardware):
    def layer(q, k, v, mask, bias):
        return _layer(q, k, v, F.BlockMask(~mask), bias)

    args = arguments_of(CALLS["mask and bias"], hardware.device, LENGTHS[0])
    assert_same(outcome(torch.compile(layer, backend="aot_eager", fullgraph=True), args), outcome(layer, args))


def test_compiled_code_summarises_a_plain_mask_anew(hardware):
    q, k, v, mask, bias = args = arguments_of(CALLS["mask and bias"], hardware.device, LENGTHS[0])
    expected, values = outcome(_layer, args), mask.clone()
    _awaiting_backward = _layer(q, k, v, mask.zero_(), bias)
    mask.data.copy_(values)  # which torch does not count, as it does not a collective's write
    assert_same(outcome(torch.compile(_layer, backend="aot_eager", fullgraph=True), args), expected)


def test_a_block_mask_follows_new_data(hardware):
    q, k, v, mask, bias = arguments_of(CALLS["mask and bias"], hardware.device, LENGTHS[0])
    summary = F.BlockMask(torch.zeros_like(mask))
    summary.tensor.data = mask
    assert_same(outcome(_layer, (q, k, v, summary, bias)), outcome(_layer, (q, k, v, mask, bias)))


@pytest.mark.parametrize("form", [F.BlockMask, lambda mask: mask], ids=["BlockMask", "plain"])
def test_the_backward_pass_takes_the_mask_that_a_hook_saved(hardware, form):
    def offloaded(q, k, v, mask, bias):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            results = _layer(q, k, v, form(mask), bias)
        mask.logical_not_()
        return results

    args = arguments_of(CALLS["mask and bias"], hardware.device, LENGTHS[0])
    assert_same(outcome(_layer, args), outcome(offloaded, args))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_mask_is_freed_with_the_saved_tensors(checkpointed):
    def layer(q, k, v, mask, bias):
        masks.append(weakref.ref(made := ~mask))
        return _layer(q, k, v, made, bias)[0]

    masks, args = [], arguments_of(CALLS["mask and bias"], "cpu", LENGTHS[0])
    out = checkpoint(layer, *args, use_reentrant=False) if checkpointed else layer(*args)
    assert (masks[0]() is None) == checkpointed
    out.backward(torch.ones_like(out))
    assert masks[0]() is None


def test_compiled_code_takes_a_numpy_scale_and_a_length_from_a_tensor():
    def layer(q, k, v, offsets):
        longest = offsets.max().item()
        return F.attention_varlen(q, k, v, offsets, offsets, longest, longest, causal=True, scale=1 / numpy.sqrt(DIM))

    args = arguments_of(CALLS["attention_varlen"], "cpu", LENGTHS[0])
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert_same(outcome(torch.compile(layer, backend="aot_eager"), args), outcome(layer, args))


def test_compiled_autograd_goes_back_through_an_eager_call():
    args = arguments_of(CALLS["matmul"], "cpu", LENGTHS[0])
    expected = outcome(F.matmul, args)
    with torch._dynamo.compiled_autograd._enable(partial(torch.compile, backend="eager")):
        assert_same(outcome(F.matmul, args), expected)


def test_a_sparse_layer_compiles(hardware):
    layer = SparseLinear.from_dense(torch.nn.Linear(64, 24).to(hardware.device, torch.bfloat16), prune=True)
    x = Maker(hardware.device)(2, 19, 64)
    assert_same(torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)(x), layer(x))


@pytest.mark.parametrize("name", ["mask and bias", "attention_varlen", "topk_attention"])
def test_a_program_exported_for_inference_can_be_trained(hardware, name):
    class Model(torch.nn.Module):
        def forward(self, *args):
            results = CALLS[name].function(*args)
            return results[0] if isinstance(results, tuple) else results

    args = arguments_of(CALLS[name], hardware.device, LENGTHS[0])
    exported = torch.export.export(Model(), tuple(x.detach() for x in args)).module()
    assert_same(outcome(exported, args), outcome(Model(), args))


def test_a_compiled_call_is_checked():
    q, k, v = Maker("cpu").heads(LENGTHS[0])
    with pytest.raises(Exception, match="must agree in batch and head dim"):
        torch.compile(F.attention, backend="aot_eager", fullgraph=True)(q[:1], k, v)
    with pytest.raises(Exception, match="softcap must be"):
        torch.compile(F.attention, backend="aot_eager", fullgraph=True)(q, k, v, softcap=-1.0)


@each_call
def test_plain_calls_go_round_the_dispatcher(hardware, call):
    args = arguments_of(call, hardware.device, LENGTHS[0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        outcome(call.function, args)
    assert not [event.name for event in profile.events() if event.name.startswith("wavegen::")]


@pytest.mark.parametrize("name", ["matmul", "mask and bias", "attention_varlen", "topk_attention", "attention_decode"])
def test_autocast(hardware, name):
    call = CALLS[name]
    args = arguments_of(call, hardware.device, LENGTHS[0])
    wide = [x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in args]
    with torch.autocast(hardware.device, torch.bfloat16):
        actual = outcome(call.function, wide)
    # A bias stays in f32, which holds scores that bf16 does not.
    expected = outcome(call.function, (*args[:3], *wide[3:]) if len(args) > 2 else args)
    assert actual[0].dtype == torch.bfloat16
    assert_same([x.float() for x in actual], [x.float() for x in expected])


@pytest.mark.parametrize("selective", [False, True])
@pytest.mark.parametrize("name", ["matmul", "rms_norm", "mask and bias"])
def test_checkpointing(hardware, name, selective):
    call = CALLS[name]
    kept = partial(create_selective_checkpoint_contexts, [torch.ops.wavegen.attention.default])
    checkpointed = partial(checkpoint, call.function, use_reentrant=False, **{"context_fn": kept} if selective else {})
    args = arguments_of(call, hardware.device, LENGTHS[0])
    with SeenOps() as seen:
        outcome(checkpointed, args)
    assert_same(outcome(checkpointed, args), outcome(call.function, args))
    if name == "mask and bias":
        assert [op._opname for op, _ in seen.calls] == ["attention"] * (2 - selective) + ["attention_backward"]


def test_threads(hardware):
    jobs = [(call.function, arguments_of(call, hardware.device, 27)) for call in CALLS.values() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(lambda job: outcome(*job), jobs))
    assert_same(outcomes, [outcome(*job) for job in jobs])


@pytest.mark.parametrize("name", ["attention", "attention_varlen", "topk_attention"])
def test_a_second_derivative_of_attention_is_refused(name):
    args = arguments_of(CALLS[name], "cpu", LENGTHS[0])
    results = CALLS[name].function(*args)
    (d_q,) = torch.autograd.grad(results[0].sum(), args[0], create_graph=True)
    with pytest.raises(wg.Error, match=f"{name} has no second derivative"):
        (d_q.sum() + args[0].sum()).backward()


def test_transforms_that_would_lose_a_derivative_are_refused():
    x = Maker("cpu")(5, LENGTHS[0])
    F.softmax(x)
    with pytest.raises(wg.Error, match="vmap"):
        torch.vmap(F.softmax)(x)
    with forward_ad.dual_level(), pytest.raises(wg.Error, match="forward-mode"):
        F.softmax(forward_ad.make_dual(x, x))
    with pytest.raises(wg.Error, match="torch.func"):
        torch.func.grad(lambda weight: (weight * F.softmax(x)).sum())(x)
    with pytest.raises(wg.Error, match="forward-mode"):
        torch.compile(lambda x: torch.func.jvp(F.softmax, (x,), (x,)), backend="aot_eager")(x)


def test_tensors_that_the_dispatcher_would_mishandle_are_refused():
    with pytest.raises(wg.Error, match="nested"):
        F.softmax(torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=torch.jagged))
    layer = SparseLinear(64, 24)
    layer.bias = layer.bias.to("meta")
    with pytest.raises(wg.Error, match="bias is on meta"):
        layer(Maker("cpu")(19, 64))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CALLS if name != "sparse_matmul"])
def test_a_cuda_graph_of_both_passes(name):
    needs_driver()
    call, stream, graph = CALLS[name], torch.cuda.Stream(), torch.cuda.CUDAGraph()
    args, later = (arguments_of(call, "cuda", LENGTHS[0]) for _ in range(2))
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        outcome(call.function, args)
    with torch.cuda.graph(graph, stream=stream):
        captured = outcome(call.function, args)
    for x, value in zip(args, later):
        x.detach().copy_(value.detach())
    graph.replay()
    assert_same(captured, outcome(call.function, later))


@pytest.mark.gpu
def test_compiled_cuda_graphs():
    needs_driver()
    compiled = torch.compile(_layer, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        args = arguments_of(CALLS["mask and bias"], "cuda", LENGTHS[0])
        assert_same(outcome(compiled, args), outcome(_layer, args))
