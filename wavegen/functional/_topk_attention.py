"""`topk_attention`: attention to each row's most important keys, which are gathered rather than masked."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

import wavegen as wg
from wavegen.kernels import topk_attention as kernels
from wavegen.kernels.attention import B, G, M, N, R
from wavegen.kernels.topk_attention import BLOCK, Block
from wavegen.kernels.topk_selection import Chunk

from . import _attention_tiles as tiles
from ._attention import attention, check_operands, checked_options
from ._common import check_tensors, machine_for
from ._dynamic_mask import by_importance, is_never_kept
from ._topk_selection import Selection, select

Tensor = torch.Tensor
_Kernel = Callable[..., None]


def topk_attention(
    q: Tensor, k: Tensor, v: Tensor, importance: Tensor, keep: int, *, causal: bool = False, scale: float | None = None
) -> Tensor:
    """`attention` in which each row sees only its `keep` keys of highest `importance`, `[B, Hkv, Sk]`.

    `importance` is also added to the scores, and so gets a gradient. The result is that of `attention` with the mask
    and the bias from `prepare_dynamic_mask`, where `causal` says which keys are allowed, but no such mask is formed.
    """
    check_operands(q, k, v)
    check_tensors((q.dtype, torch.float32), q=q, importance=importance)
    if importance.shape != k.shape[:3]:
        raise wg.Error(f"importance has shape {tuple(importance.shape)}, but the keys have {tuple(k.shape[:3])}")
    if isinstance(keep, bool) or not isinstance(keep, int) or keep < 1:
        raise wg.Error(f"keep must be an int that is at least 1, not {keep!r}")
    scale, keep = checked_options(q.shape[3], 0, causal, None, scale).scale, min(keep, k.shape[2])
    if not causal or q.shape[2] == 1 or 0 in (*q.shape[:3], keep):
        return _with_the_same_keys(q, k, v, importance, keep, scale)
    selection = select(importance.detach(), keep, q.shape[2])
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v, importance)):
        return _CausalTopk.apply(q, k, v, importance, selection, scale)
    return _forward(q, k, v, selection, scale, None, None)


def _with_the_same_keys(q: Tensor, k: Tensor, v: Tensor, importance: Tensor, keep: int, scale: float) -> Tensor:
    best = by_importance(importance.detach())[1][..., :keep]
    k, v = (x.gather(2, best[..., None].expand(-1, -1, -1, x.shape[3])) for x in (k, v))
    bias = importance.gather(2, best)[:, :, None]
    filler = is_never_kept(bias)
    return attention(q, k.masked_fill(filler.mT, 0), v, bias=bias.masked_fill(filler, -torch.inf), scale=scale)


@cache
def _by_rows(body: _Kernel, slots: int, persistent: bool) -> _Kernel:
    """Every block has about `keep` keys, so fixed shares are fair. Hardly a step is empty, so a scan would not pay."""
    kernel = wg.kernel(body, grid={B: 1, G: 1, Block: 1, M: BLOCK, R: 1}, loop={N: slots})
    return kernel.configure(skip=False, persistent=persistent)


@cache
def _by_slots(rows: int) -> _Kernel:
    return wg.kernel(kernels.topk_key_gradients, grid={B: 1, G: 1, Chunk: 1, Block: 1, N: BLOCK}, loop={R: 1, M: rows})


class _Steps(NamedTuple):
    """The loops' tiles: the largest that leave registers for a step's biases and intervals."""

    forward: int
    queries: int
    keys: int
    values: int | None = None  # where the gradients of k and v do not fit in registers together


# By the largest head dim that they serve.
_STEPS_WITH_TMA = {
    64: _Steps(96, 64, 48),
    96: _Steps(96, 64, 64),
    128: _Steps(96, 64, 48),
    192: _Steps(64, 64, 64, 32),
    256: _Steps(64, 48, 48, 32),
}
_STEPS_WITHOUT = {
    96: _Steps(48, 64, 32),
    128: _Steps(64, 64, 32),
    192: _Steps(32, 32, 32, 32),
    256: _Steps(32, 16, 16, 32),
}


def _steps(q: Tensor, v: Tensor) -> _Steps:
    target, head_dim = machine_for(q)[0], max(q.shape[3], v.shape[3])
    if target.serial:
        return _Steps(128, 128, 128)
    table = _STEPS_WITH_TMA if target.tma else _STEPS_WITHOUT
    return next(steps for largest, steps in table.items() if head_dim <= largest)


def _grouped(k: Tensor, *tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.unflatten(1, (k.shape[1], x.shape[1] // k.shape[1])) for x in tensors]


def _new_rows(q: Tensor) -> Tensor:
    """A float for each query. Rows start at multiples of 16 bytes, so that TMA can load them."""
    return q.new_empty((*q.shape[:2], -(-q.shape[2] // 4) * 4), dtype=torch.float32)[..., : q.shape[2]]


def _launch_rows(
    body: _Kernel, slots: int, q: Tensor, k: Tensor, v: Tensor, own: list[Any], selection: Selection, scale: float
) -> None:
    _by_rows(body, slots, machine_for(q)[0].tma)(
        *_grouped(k, q), k, v, *_grouped(k, *own), selection.biases, selection.ends, selection.firsts, selection.stops,
        -(-q.shape[2] // BLOCK), BLOCK, selection.keep, scale,
    )  # fmt: skip


def _forward(
    q: Tensor, k: Tensor, v: Tensor, selection: Selection, scale: float, peaks: Tensor | None, log_totals: Tensor | None
) -> Tensor:
    out, step = q.new_empty((*q.shape[:3], v.shape[3])), _steps(q, v).forward
    _launch_rows(kernels.topk_attention, step, q, *selection.gathered(k, v), [out, peaks, log_totals], selection, scale)
    return out


class _CausalTopk(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, importance: Tensor, selection: Selection, scale: float
    ) -> Tensor:
        peaks, log_totals = _new_rows(q), _new_rows(q)
        out = _forward(q, k, v, selection, scale, peaks, log_totals)
        # The slots' keys and values are twice the size of k and v, and quick to gather again.
        context.save_for_backward(q, k, v, importance, out, peaks, log_totals, *selection[1:])
        context.keep, context.scale = selection.keep, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, importance, out, peaks, log_totals, *tables = context.saved_tensors
        selection, scale, steps = Selection(context.keep, *tables), context.scale, _steps(q, v)
        d_out = d_out if tiles.suits_tma(d_out) else d_out.contiguous()
        shifts, deltas = _new_rows(q), _new_rows(q)
        tiles.statistics_kernel(*_grouped(k, out, d_out, log_totals, None, shifts, deltas))

        rows, gathered = [d_out, peaks, shifts, deltas], selection.gathered(k, v)
        d_q = q.new_empty(q.shape) if context.needs_input_grad[0] else None
        if d_q is not None:
            _launch_rows(kernels.topk_query_gradients, steps.queries, q, *gathered, [*rows, d_q], selection, scale)
        sums = d_k, d_v, d_importance = [
            x.new_zeros(x.shape, dtype=torch.float32) if wanted else None
            for x, wanted in zip((k, v, importance), context.needs_input_grad[1:])
        ]
        if steps.values:
            _add_key_gradients(steps.values, q, *gathered, rows, [None, d_v, None], selection, scale)
        together = [d_k, None if steps.values else d_v, d_importance]
        _add_key_gradients(steps.keys, q, *gathered, rows, together, selection, scale)
        rounded = (None if total is None else total.to(x.dtype) for total, x in zip(sums, (k, v, importance)))
        return d_q, *rounded, None, None


def _add_key_gradients(
    step: int, q: Tensor, k: Tensor, v: Tensor, rows: list[Any], sums: list[Any], selection: Selection, scale: float
) -> None:
    if all(total is None for total in sums):
        return
    _, keys, biases, starts, ends, _, _ = selection
    bounds = [bound for x in (starts, ends) for bound in x.unflatten(3, (-1, BLOCK)).aminmax(dim=4)]
    kernel, by_chunk = _by_slots(step), (k, v, keys, biases, starts, ends, *bounds)
    # One launch for each chunk puts the additions to a key in order.
    together = 1 if torch.are_deterministic_algorithms_enabled() else k.shape[2]
    for own_k, own_v, *tables in zip(*(x.split(together, dim=2) for x in by_chunk)):
        kernel(*_grouped(k, q), own_k, own_v, *_grouped(k, *rows), *sums, *tables, BLOCK, scale)
