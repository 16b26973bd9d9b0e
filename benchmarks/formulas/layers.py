"""Norms, linear layers and linear attention, each against `torch.compile`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from examples.formulas import layers, linear_attention, norms, references

from ..case import Function
from ..everyday.case import BF16, randn
from ..timing import race_on_device
from . import peers
from .attention import by_key_head
from .case import Formula, Setup

Tensor = torch.Tensor

_ROWS, _LENGTH = 16384, 4096
_TOKENS, _WIDTH, _VOCABULARY = 16384, 2048, 128256
_POINTS, _CENTROIDS, _DEPTH = 131072, 4096, 128
_CHUNKS = 4, 16, 64, 64, 128  # a sequence is 64 chunks of 64
_SLICES = 16  # of the rows, where a reference's products would not fit in memory
_IGNORED_SHARE = 0.1


def _against_compiled(function: Any, *tensors: Tensor) -> Setup:
    reference = getattr(references, function.__name__)
    return Setup(function, reference, tensors, {"torch.compile": peers.compiled(reference)})


def _norm(name: str, function: Any, matrices: int, vectors: int, trips: tuple[int, int]) -> Formula:
    """`trips` counts the matrices that must be read or written: by the forward pass, and by both."""

    def build(device: str, small: bool) -> Setup:
        shape = (70, 200) if small else (_ROWS, _LENGTH)
        tensors = [randn(device, *shape) for _ in range(matrices)] + [randn(device, shape[1]) for _ in range(vectors)]
        return _against_compiled(function, *tensors)

    forward, both = (count * _ROWS * _LENGTH * BF16.itemsize for count in trips)
    in_graphs = partial(race_on_device, graph_below=1.0)  # autograd's time on the host would hide the kernels'
    return Formula(f"{name} {_ROWS}x{_LENGTH}", build, bytes_moved=(forward, both), training_race=in_graphs)


def _loss_in_slices(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    def total(rows: Tensor, wide: Tensor, own: Tensor) -> Tensor:
        return references.linear_cross_entropy(rows, wide.to(rows.dtype), own) * (own != layers.IGNORED).sum()

    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))  # so that its gradient is summed in f32
    slices = zip(x.chunk(_SLICES), labels.chunk(_SLICES))
    totals = [checkpoint(total, rows, wide, own, use_reentrant=False) for rows, own in slices]
    return torch.stack(totals).sum() / (labels != layers.IGNORED).sum()


def _cross_entropy(device: str, small: bool) -> Setup:
    tokens, width, vocabulary = (160, 64, 300) if small else (_TOKENS, _WIDTH, _VOCABULARY)
    labels = torch.randint(vocabulary, (tokens,), device=device)
    labels.masked_fill_(torch.rand(tokens, device=device) < _IGNORED_SHARE, layers.IGNORED)
    x, weight = randn(device, tokens, width), randn(device, vocabulary, width, scale=width**-0.5)
    return replace(_against_compiled(layers.linear_cross_entropy, x, weight, labels), reference=_loss_in_slices)


def _mlp(*sizes: int) -> Formula:
    def build(device: str, small: bool) -> Setup:
        rows, width, hidden = (70, 64, 200) if small else sizes
        weights = (randn(device, n, k, scale=k**-0.5) for n, k in ((hidden, width), (hidden, width), (width, hidden)))
        return _against_compiled(layers.swiglu_mlp, randn(device, rows, width), *weights)

    flops = 6 * sizes[0] * sizes[1] * sizes[2]
    return Formula(f"SwiGLU MLP {'x'.join(map(str, sizes))}", build, (flops, 3 * flops))


def _linear_attention(device: str, small: bool) -> Setup:
    shape = (1, 2, 5, 16, 32) if small else _CHUNKS
    log_decay = -(2 ** -torch.linspace(3, 10, shape[1], device=device))
    tensors = [*(randn(device, *shape, scale=shape[-1] ** -0.25) for _ in range(3)), log_decay]
    others = {"torch.compile": peers.compiled(peers.linear_attention)}
    return Setup(
        linear_attention.linear_attention, by_key_head(references.linear_attention), tensors, others, fixed=[3]
    )


def check_nearest(picks: Tensor, _: Function, inputs: Sequence[Tensor]) -> None:
    """Rounding decides between centroids that are about as near, so this compares their distances."""
    points, centroids = (x.double() for x in inputs)
    for rows, own in zip(points.chunk(_SLICES), picks.chunk(_SLICES), strict=True):
        distances = torch.cdist(rows, centroids)
        if wrong := int((distances.gather(1, own[:, None])[:, 0] > distances.amin(1) * (1 + 1e-5)).sum()):
            raise ValueError(f"wrong result: {wrong} points of {len(rows)} have a nearer centroid")


def _nearest_centroid(device: str, small: bool) -> Setup:
    points, centroids, depth = (160, 300, 32) if small else (_POINTS, _CENTROIDS, _DEPTH)
    setup = _against_compiled(layers.nearest_centroid, randn(device, points, depth), randn(device, centroids, depth))
    return replace(setup, check=check_nearest)


_LOGITS = 2 * _TOKENS * _WIDTH * _VOCABULARY
FORMULAS = [
    _norm("layer norm", norms.layer_norm, matrices=1, vectors=2, trips=(2, 5)),
    _norm("add and RMS norm", norms.add_rms_norm, matrices=2, vectors=1, trips=(4, 8)),
    Formula(f"linear cross-entropy {_TOKENS}x{_WIDTH}x{_VOCABULARY}", _cross_entropy, (_LOGITS, 3 * _LOGITS)),
    _mlp(8192, 4096, 14336),
    _mlp(131072, 256, 1024),
    Formula("linear attention 4x16x4096x128", _linear_attention),
    Formula(
        f"nearest centroid {_POINTS}x{_CENTROIDS}x{_DEPTH}",
        _nearest_centroid,
        (2 * _POINTS * _CENTROIDS * _DEPTH, None),
        has_gradients=False,
    ),
]
