"""This folder's formulas in plain torch of any dtype. The tests and the benchmarks compare with these."""

import math

import torch
import torch.nn.functional as F


def scores(q, k, scale):
    return q @ k.mT * scale


def causally(s):
    return s.masked_fill(torch.ones(s.shape[-2:], dtype=torch.bool, device=s.device).triu(1), -math.inf)


def distances(s):
    rows, columns = (torch.arange(size, device=s.device) for size in s.shape[-2:])
    return columns - rows[:, None]


def attention(q, k, v, scale, causal=False):
    s = scores(q, k, scale)
    return (causally(s) if causal else s).softmax(-1) @ v


def grouped(q, k, v, scale, causal=False):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return attention(q, k, v, scale, causal)


def alibi(q, k, v, slopes, scale):
    s = scores(q, k, scale)
    return causally(s + slopes[:, None, None] * distances(s)).softmax(-1).to(v.dtype) @ v


def soft_capped(q, k, v, scale, cap):
    return causally(cap * torch.tanh(scores(q, k, scale / cap))).softmax(-1) @ v


def with_sink(q, k, v, sinks, scale):
    s = causally(scores(q, k, scale))
    return torch.cat([s, sinks[:, None, None].expand(*s.shape[:-1], 1).to(s.dtype)], -1).softmax(-1)[..., :-1] @ v


def within_documents(q, k, v, ids, scale):
    apart = ids[:, None, : q.shape[2], None] != ids[:, None, None, :]
    return causally(scores(q, k, scale).masked_fill(apart, -math.inf)).softmax(-1) @ v


def relative(q, k, v, table, scale):
    """Each row of the bias is a window on one list, whose gradient is quicker to sum than a gather's."""
    queries, keys, entries = q.shape[-2], k.shape[-2], table.shape[1]
    places = (torch.arange(1 - queries, keys, device=q.device) + entries // 2).clamp(0, entries - 1)
    bias = table.to(torch.promote_types(table.dtype, torch.float32))[:, places].unfold(1, keys, 1).flip(1)
    return (scores(q, k, scale) + bias).softmax(-1).to(v.dtype) @ v


def sigmoid(q, k, v, scale, bias, causal=False):
    s = scores(q, k, scale) + bias
    return (causally(s) if causal else s).sigmoid() @ v


def pair_biased(q, k, v, bias, scale):
    return (scores(q, k, scale) + bias).softmax(-1) @ v


def layer_norm(x, weight, bias, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def add_rms_norm(x, residual, weight, eps=1e-6):
    total = x + residual
    return F.rms_norm(total, x.shape[-1:], weight, eps), total


def linear_cross_entropy(x, weight, labels):
    logits = x @ weight.T
    return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), labels)


def swiglu_mlp(x, gate, up, down):
    return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T


def nearest_centroid(x, centroids):
    wide = torch.promote_types(x.dtype, torch.float32)
    return (centroids.to(wide).square().sum(1) - 2 * (x @ centroids.T).to(wide)).argmin(1)


def linear_attention(q, k, v, log_decay):
    """With no chunks: every query against every earlier key."""
    s = q.flatten(2, 3) @ k.flatten(2, 3).mT
    weights = s * causally(log_decay[:, None, None] * -distances(s)).exp()
    return (weights.to(v.dtype) @ v.flatten(2, 3)).view_as(v)
