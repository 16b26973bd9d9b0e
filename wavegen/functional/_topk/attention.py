"""`topk_attention`: attention to each row's most important keys, which are gathered rather than masked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from operator import methodcaller
from typing import Any, NamedTuple

import torch

import wavegen as wg
from wavegen.functional._attention.arguments import Options, check_operands, checked_options
from wavegen.functional._attention.dense import attention
from wavegen.functional._attention.passes import by_group, loadable, new_results, row_deltas
from wavegen.functional._autocast import Autocast
from wavegen.functional._common import check_tensors, is_count, machine_for, new_gradients
from wavegen.functional._op import LibraryOp
from wavegen.kernels import topk_attention as kernels
from wavegen.kernels.attention import B, G, M, N, R
from wavegen.kernels.topk_attention import BLOCK, Block
from wavegen.kernels.topk_selection import Chunk
from wavegen.language.torch_op.base import Gradient
from wavegen.runtime.calling.tape import derived, new_tensor
from wavegen.runtime.torch_link.eager import needs_gradient

from .dynamic_mask import by_importance, is_never_kept
from .selection import Selection, select

Tensor = torch.Tensor
_Kernel = Callable[..., None]

_AUTOCAST = Autocast(("q", "k", "v"), ("importance",))
_Results = tuple[Tensor, Tensor | None, Tensor | None]  # the output, the peaks and the shifts


def topk_attention(
    q: Tensor, k: Tensor, v: Tensor, importance: Tensor, keep: int, *, causal: bool = False, scale: float | None = None
) -> Tensor:
    """`attention` in which each row sees only its `keep` keys of highest `importance`, `[B, Hkv, Sk]`.

    `importance` is also added to the scores, and so gets a gradient. The result is that of `attention` with the mask
    and the bias from `prepare_dynamic_mask`, where `causal` says which keys are allowed, but no such mask is formed.
    """
    q, k, v, importance = _AUTOCAST.applied(("q", "k", "v", "importance"), (q, k, v, importance))  # for the checks
    check_operands(q, k, v, largest_head_dim=max(_STEPS_WITH_TMA), narrow=())
    check_tensors((q.dtype, torch.float32), q=q, importance=importance)
    if importance.shape != k.shape[:3]:
        raise wg.Error(f"importance has shape {tuple(importance.shape)}, but the keys have {tuple(k.shape[:3])}")
    if not is_count(keep) or keep < 1:
        raise wg.Error(f"keep must be an int that is at least 1, not {keep!r}")
    scale, keep = checked_options(causal, None, scale).scale, torch.sym_min(keep, k.shape[2])
    if not causal or q.shape[2] == 1 or 0 in (*q.shape[:3], keep):
        return _with_the_same_keys(q, k, v, importance, keep, scale)
    selection = select(importance.detach(), keep, q.shape[2])
    return _forward(q, k, v, importance, scale, *selection, needs_gradient(q, k, v, importance))[0]


def _with_the_same_keys(q: Tensor, k: Tensor, v: Tensor, importance: Tensor, keep: int, scale: float | None) -> Tensor:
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
    return [by_group(x, k.shape[1]) for x in tensors]


def _launch_rows(
    body: _Kernel, slots: int, q: Tensor, k: Tensor, v: Tensor, own: list[Any], selection: Selection, scale: float
) -> None:
    _by_rows(body, slots, machine_for(q)[0].tma)(
        *_grouped(k, q),
        k,
        v,
        *_grouped(k, *own),
        selection.biases,
        selection.ends,
        selection.firsts,
        selection.stops,
        -(-q.shape[2] // BLOCK),
        BLOCK,
        selection.keep,
        scale,
    )


def _scale(q: Tensor, scale: float | None) -> float:
    return Options(None, None, scale, None).resolved(q.shape[3], longest=0).scale


def _new_results(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> _Results:
    out, _, peaks, shifts = new_results(q, v, for_gradients=rest[-1])
    return out, peaks, shifts


def _run_forward(q: Tensor, k: Tensor, v: Tensor, importance: Tensor, scale: float | None, *rest: Any) -> _Results:
    results, selection, step = _new_results(q, k, v, *rest), Selection(*rest[:-1]), _steps(q, v).forward
    _launch_rows(kernels.topk_attention, step, q, *selection.gathered(k, v), [*results], selection, _scale(q, scale))
    return results


def _run_backward(
    out: Tensor,
    peaks: Tensor,
    shifts: Tensor,
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    importance: Tensor,
    scale: float | None,
    *rest: Any,
) -> tuple[Tensor | None, ...]:
    selection, wanted, scale, steps = Selection(*rest[:-4]), rest[-4:], _scale(q, scale), _steps(q, v)
    d_out = loadable(d_out, out)
    deltas, _ = row_deltas(out, d_out, None, k.shape[1])

    # The slots' keys and values are twice the size of k and v, and quicker to gather again than to keep.
    rows, gathered, (d_q,) = [d_out, peaks, shifts, deltas], selection.gathered(k, v), new_gradients([q], wanted)
    if d_q is not None:
        _launch_rows(kernels.topk_query_gradients, steps.queries, q, *gathered, [*rows, d_q], selection, scale)
    sums = d_k, d_v, d_importance = [
        new_tensor(x, x.shape, torch.float32, zeros=True) if wants else None
        for x, wants in zip((k, v, importance), wanted[1:])
    ]
    if steps.values:
        _add_key_gradients(steps.values, q, *gathered, rows, [None, d_v, None], selection, scale)
    together = [d_k, None if steps.values else d_v, d_importance]
    _add_key_gradients(steps.keys, q, *gathered, rows, together, selection, scale)
    casts = (methodcaller("to", x.dtype) for x in (k, v, importance))
    return d_q, *(None if total is None else derived(cast, total) for cast, total in zip(casts, sums))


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


def _gradients(wanted: Sequence[bool], *kept: Any) -> tuple[Tensor | None, ...]:
    *args, for_gradients, out, peaks, shifts, d_out, _, _ = kept
    if not for_gradients:  # the graph was traced for inference
        _, peaks, shifts = _forward(*args, True)
    return _backward(out, peaks, shifts, d_out, *args, *wanted[:4])


# `importance` is there for its gradient: its values are in the selection.
_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor importance, float? scale, SymInt keep, " + ", ".join(
    f"Tensor {name}" for name in Selection._fields[1:]
)
_forward = LibraryOp(
    f"topk_attention({_ARGUMENTS}, bool for_gradients) -> (Tensor, Tensor?, Tensor?)",
    _run_forward,
    _new_results,
    Gradient(_gradients),
    _AUTOCAST,
)
_backward = LibraryOp(
    f"topk_attention_backward(Tensor out, Tensor peaks, Tensor shifts, Tensor? d_out, {_ARGUMENTS}, bool for_q,"
    " bool for_k, bool for_v, bool for_importance) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    _run_backward,
    lambda out, peaks, shifts, d_out, *args: new_gradients(args, args[-4:]),
)
