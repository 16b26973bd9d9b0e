"""Finds the schedules that the library and the examples ship, by calling them and recording what they would launch."""

import importlib
import inspect
import itertools
import pkgutil
from unittest import mock

import torch
from support import meta

import examples
import wavegen as wg
from examples import attention, gemm, gemm_bias_gelu, linear_attention, sigmoid_attention, swiglu
from wavegen import flash_attn, functional
from wavegen.ir.divided import divided_size
from wavegen.language.kernel import Kernel
from wavegen.nn import SparseLinear
from wavegen.runtime.calling.arguments import check_arguments
from wavegen.targets import TARGETS

_MULTIPROCESSORS = {"sm_90a": 132, "sm_80": 108}


def launches(calls):
    """Each kernel that these calls reach, with its arguments. None is run."""
    found = []
    with mock.patch.object(Kernel, "__call__", lambda kernel, *args, **flags: found.append((kernel, args, flags))):
        calls()
    return found


def _empty(*shape, dtype=torch.bfloat16):
    """On the CPU, where the simulated target picks the tiles. Its pages are never touched."""
    return torch.empty(shape, dtype=dtype)


def _matmul():
    sides = (16, 32, 64, 128, 256, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192)
    for m, n, k in itertools.product(sides, sides, (256, 1024, 2048, 4096, 16384)):
        functional.matmul(_empty(m, k), _empty(k, n))
    for dtype in (torch.float16, torch.float32, torch.int32):
        functional.matmul(_empty(4096, 4096, dtype=dtype), _empty(4096, 4096, dtype=dtype))
    functional.matmul(_empty(4096, 4096), _empty(4096, 4096).T)
    functional.matmul(_empty(8, 2048, 2048), _empty(8, 2048, 2048))
    for dtype, m in itertools.product((torch.int8, torch.float8_e4m3fn, torch.float32), (16, 4096)):
        a, b = _empty(m, 4096, dtype=dtype), _empty(4096, 4096, dtype=dtype).T
        functional.matmul(a, b, precision="tf32" if dtype == torch.float32 else None)


def _sparse_matmul():
    shapes = [(4096, 16), (4096, 4096), (2816, 2304)]
    for dtype, (m, n) in itertools.product((torch.bfloat16, torch.int8, torch.float8_e4m3fn), shapes):
        a = functional.compress_2_4(torch.zeros(m, 256, dtype=dtype))
        functional.sparse_matmul(a, _empty(n, 256, dtype=dtype).T)
    for side in (512, 1024, 1408, 4096):
        functional.sparse_matmul(functional.compress_2_4(_empty(side, 256).zero_()), _empty(256, side))
    SparseLinear(256, 4096)(_empty(4096, 256))


def _attention():
    for dim, length, causal in itertools.product((64, 96, 128, 192, 256), (64, 128, 1024, 4096, 16384), (False, True)):
        x = _empty(1, 2, length, dim)
        functional.attention(x, x, x, causal=causal)
    x = _empty(1, 2, 4096, 128)
    for options in ({"window": (256, 0)}, {"softcap": 30.0}, {"return_lse": True}):
        functional.attention(x, x, x, **options)


def _varlen():
    offsets = _empty(3, dtype=torch.int32)
    for dim, longest, causal in ((64, 1024, True), (64, 4096, False), (128, 4096, True), (256, 1024, True)):
        x = _empty(2 * longest, 2, dim).requires_grad_()
        out = functional.attention_varlen(x, x, x, offsets, offsets, longest, longest, causal=causal)
        torch.autograd.grad(out, x, x)


def _decode():
    for dim, batch, queries in ((64, 1, 1), (64, 1, 16), (128, 1, 1), (128, 64, 1), (128, 1, 16), (256, 1, 16)):
        q, cache = _empty(batch, 16, queries, dim), _empty(batch, 4, 2048, dim)
        lengths, table = _empty(batch, dtype=torch.int32), _empty(batch, 128, dtype=torch.int32)
        functional.attention_decode(q, cache, cache, lengths)
        functional.attention_decode(q, *[cache.view(-1, 4, 16, dim)] * 2, lengths, block_table=table)
        functional.attention_decode(q, *[cache.view(-1, 4, 64, dim)] * 2, lengths, block_table=table)
    functional.attention(q, cache, cache)


def _drop_ins():
    """torch's causal alignment, what only `wavegen.flash_attn` reaches, fp8, dropout and wide heads."""
    q, x, slopes = _empty(1, 2, 512, 128), _empty(1, 2, 1024, 128), _empty(2, dtype=torch.float32)
    functional.scaled_dot_product_attention(q, x, x, is_causal=True)
    lengths, offsets, table = (_empty(*shape, dtype=torch.int32) for shape in ([1], [2], [1, 4]))
    q, new, pages = q.transpose(1, 2), _empty(1, 1, 2, 128), _empty(4, 256, 2, 128)
    flash_attn.flash_attn_varlen_func(q[0], pages, pages, offsets, offsets, 512, 1024, causal=True, block_table=table)
    many, tables, small = _empty(65, dtype=torch.int32), _empty(64, 64, dtype=torch.int32), pages.view(-1, 16, 2, 128)
    flash_attn.flash_attn_varlen_func(q[0], small, small, many, many, 400, 1024, causal=True, block_table=tables)
    flash_attn.flash_attn_with_kvcache(q, pages, pages, cache_seqlens=lengths, causal=True)
    caches, rotary = _empty(2, *pages.shape), _empty(2, 256, 64)
    flash_attn.flash_attn_with_kvcache(new, *caches, new, new, *rotary, lengths, alibi_slopes=slopes)
    cache = _empty(1, 2, 2048, 128, dtype=torch.float8_e4m3fn)
    functional.attention_decode(x[:, :, :1], cache, cache, lengths)
    for dim, dropout_p in ((64, 0.1), (128, 0.1), (512, 0.0)):
        x = _empty(1, 2, 1024, dim).requires_grad_()
        torch.autograd.grad(functional.scaled_dot_product_attention(x, x, x, dropout_p=dropout_p), x, x)


def _softmax():
    for length in (40, 128, 1000, 1024, 4096, 5120, 16384, 32768):
        functional.softmax(_empty(64, length))
    functional.softmax(_empty(512, 512), dim=0)
    for shape in ((8, 131072), (4096, 50257), (4, 1_000_000)):
        functional.softmax(_empty(*shape))


def _rms_norm():
    for length in (40, 128, 1000, 1024, 4096, 5120, 16384, 32768):
        functional.rms_norm(_empty(64, length), _empty(length))


def _masks():
    x, keep = _empty(1, 2, 1024, 128), torch.ones(1, 1, 1024, 1024, dtype=torch.bool)
    for mask in (keep, functional.BlockMask(keep).frozen()):
        functional.attention(x, x, x, mask, _empty(1, 2, 1024, 1024))


def _gradients():
    for dim, causal in itertools.product((64, 128, 256), (False, True)):
        x = _empty(1, 2, 1024, dim).requires_grad_()
        torch.autograd.grad(functional.attention(x, x, x, causal=causal), x, x)
    x = _empty(1, 2, 4096, 128).requires_grad_()
    torch.autograd.grad(functional.attention(x, x, x, causal=True), x, x)
    for length in (1000, 8192):
        x, weight = _empty(64, length).requires_grad_(), _empty(length).requires_grad_()
        torch.autograd.grad([functional.softmax(x), functional.rms_norm(x, weight)], [x, weight], [x, x])


def _masked_gradients():
    keep = torch.ones(1, 1, 1024, 1024, dtype=torch.bool)
    for dim, bias_shape in ((64, (2, 1024, 1024)), (128, (1, 1024, 1024)), (128, (1, 1, 1024)), (256, (2, 1024, 1024))):
        q, k, bias = (_empty(1, *shape).requires_grad_() for shape in ((2, 1024, dim), (1, 1024, dim), bias_shape))
        torch.autograd.grad(functional.attention(q, k, k, keep, bias), [q, k, bias], q)
        if bias_shape[1] == 1:
            torch.autograd.grad(functional.attention(q, k, k, bias=bias), [q, k, bias], q)


def _topk_attention():
    for dim in (64, 96, 128, 192, 256):
        q, k, importance = (_empty(1, *shape).requires_grad_() for shape in ((2, 1024, dim), (1, 1024, dim), (1, 1024)))
        torch.autograd.grad(functional.topk_attention(q, k, k, importance, 256, causal=True), [q, k, importance], q)
        if dim == 128:
            for causal in (False, True):
                functional.topk_attention(q.detach(), k.detach(), k.detach(), importance.detach(), 256, causal=causal)


def _stand_in(parameter, size):
    shape = (divided_size(dim, size) for dim in parameter.dims)
    return meta(*shape, dtype=getattr(torch, (parameter.dtype or wg.bf16).torch_name))


def _examples():
    """Every kernel in every file, with each of its flags on and off. Only the sizes of whole dims matter."""
    for file in pkgutil.iter_modules(examples.__path__):
        module = importlib.import_module(f"examples.{file.name}")
        for kernel in (value for value in vars(module).values() if isinstance(value, Kernel)):
            parameters = inspect.signature(kernel).parameters.values()
            flags = [each.name for each in parameters if each.default is False]
            counts = {
                each.name: 8 for each in parameters if each.kind == each.KEYWORD_ONLY and each.default is each.empty
            }
            for size, settings in itertools.product((64, 128), itertools.product((False, True), repeat=len(flags))):
                args = [_stand_in(each, size) if each.kind == "memory" else 1 for each in kernel._parameters.positional]
                kernel(*args, **counts, **dict(zip(flags, settings)))
    # The tiles that are None grow with the lengths.
    x, q = meta(4096, 4096, dtype=torch.bfloat16), meta(2, 16, 4096, 128, dtype=torch.bfloat16)
    gemm.gemm(x, x, x)
    swiglu.swiglu(x, x, x, x)
    gemm_bias_gelu.gemm_bias_gelu(x, x, x[0], x)
    attention.attention(q, q, q, q, 1.0, causal=True)
    sigmoid_attention.sigmoid_attention(q, q, q, q, 1.0, 1.0)
    x = _empty(1, 2, 256, 128)  # its chunk is a scalar's size, which is 1 above
    linear_attention.chunked(x, x, x, _empty(1, 2, 256, dtype=torch.float32), _empty(1, 2, 128, 128).float())


CALLS = {
    "matmul": _matmul,
    "sparse_matmul": _sparse_matmul,
    "attention": _attention,
    "attention_varlen": _varlen,
    "attention_decode": _decode,
    "scaled_dot_product_attention": _drop_ins,
    "softmax": _softmax,
    "rms_norm": _rms_norm,
    "BlockMask": _masks,
    "gradients": _gradients,
    "masked gradients": _masked_gradients,
    "topk_attention": _topk_attention,
    "examples": _examples,
}


def _schedule_of(kernel, args, flags, target):
    """Each schedule is a kernel of its own, or a choice for one whose tiles are None."""
    if not kernel._schedule.open_dims:
        return kernel
    args, flags = kernel._parameters.by_position(args, flags)
    arguments = check_arguments(kernel._parameters.positional, args)
    return kernel, kernel._specialised(arguments, kernel._parameters.constants(flags), TARGETS[target]).signature.choice


def shipped(target, family, every_signature):
    """Each distinct program, or one for every fourth schedule, under a name that says how to get it again."""
    with wg.simulate(target) as simulation:
        simulation.multiprocessors = _MULTIPROCESSORS[target]
        launched = launches(CALLS[family])
    if not every_signature:
        launched = list({_schedule_of(*launch, target): launch for launch in launched}.values())[::4]
    found = {}
    for kernel, args, flags in launched:
        compiled = kernel.compile(*args, target=target, **flags)
        if compiled._variant not in found:
            shapes = [(*arg.shape, arg.dtype) for arg in args if isinstance(arg, torch.Tensor)]
            found[compiled._variant] = f"{kernel.__name__} on {shapes} with {flags}, {compiled.schedule}", compiled
    return dict({compiled.scheduled: (name, compiled) for name, compiled in found.values()}.values())
