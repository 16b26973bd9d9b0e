"""The drop-in functions against our own, and the cases that training and serving bring."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from wavegen import flash_attn, functional

from .attention import head_by_head, plain_attention
from .backward import backward_of, gradients_by_key_head
from .case import Case, Contest, Function, Result, check, normal
from .timing import Call, Race, race_on_device

Tensor = torch.Tensor

_HEADS, _KV_HEADS, _DIM = 32, 8, 128
_BACKENDS = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
_WITH_MATH = *_BACKENDS, SDPBackend.MATH


def _both_passes(function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
    return backward_of(function, *inputs)()


@dataclass(frozen=True)
class AgainstBackends:
    """The peer is the fastest back end of SDPA that takes the case."""

    shape: tuple[int, int, int, int]
    causal: bool
    dropout_p: float = 0.0
    backward: bool = True
    backends: Sequence[SDPBackend] = _BACKENDS
    device: str = "cuda"
    race: Race = race_on_device

    @property
    def name(self) -> str:
        options = ", causal" * self.causal + f", dropout {self.dropout_p}" * bool(self.dropout_p)
        return f"dim {self.shape[3]}, length {self.shape[2]}{options}, {'both passes' if self.backward else 'forward'}"

    def warm(self) -> None:
        inputs = self._inputs()
        self._check(inputs)
        list(self._peers(inputs))

    def measure(self) -> list[Result]:
        inputs, (batch, heads, length, dim) = self._inputs(), self.shape
        self._check(inputs)
        peers = dict(self._peers(inputs))
        ours, *seconds = self.race([self._timed(self._ours, inputs), *peers.values()])
        flops = (2 if self.causal else 4) * batch * heads * length**2 * dim * (3.5 if self.backward else 1)
        return [Result(self.name, ours, min(seconds), flops, others=dict(zip(peers, seconds)))]

    def _inputs(self) -> list[Tensor]:
        torch.manual_seed(0)
        return [normal(*self.shape, device=self.device) for _ in range(4)]

    def _ours(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.attention(q, k, v, causal=self.causal, dropout_p=self.dropout_p)

    def _timed(self, function: Function, inputs: Sequence[Tensor]) -> Call:
        return partial(_both_passes, function, *inputs) if self.backward else partial(function, *inputs[:3])

    def _peers(self, inputs: Sequence[Tensor]) -> Iterator[tuple[str, Call]]:
        def peer(backend: SDPBackend, *qkv: Tensor) -> Tensor:
            with sdpa_kernel(backend):
                return torch.nn.functional.scaled_dot_product_attention(*qkv, None, self.dropout_p, self.causal)

        for backend in self.backends:
            with suppress(RuntimeError):
                (call := self._timed(partial(peer, backend), inputs))()
                yield backend.name, call

    def _check(self, inputs: Sequence[Tensor]) -> None:
        def seeded(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            torch.manual_seed(1)
            return self._ours(q, k, v)

        # Under equal scores, values that each pick one key show which weights stay.
        zeros, (*_, length, dim) = torch.zeros_like(inputs[0]), self.shape
        picks = torch.eye(length, device=zeros.device, dtype=zeros.dtype).split(dim, 1) if self.dropout_p else []
        stays = [seeded(zeros, zeros, pick.repeat(*self.shape[:2], 1, 1)) != 0 for pick in picks]

        def plain(q: Tensor, k: Tensor, v: Tensor, *stays: Tensor) -> Tensor:
            weights = plain_attention(q, k, torch.eye(length, device=q.device, dtype=q.dtype), self.causal)
            return (weights * torch.cat(stays, -1) / (1 - self.dropout_p) if stays else weights) @ v

        check(seeded(*inputs[:3]), head_by_head(plain), [*inputs[:3], *stays])
        if self.backward:
            check(_both_passes(seeded, *inputs), gradients_by_key_head(plain), [*inputs[:3], *stays, inputs[3]])


def _plain_tokens(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One causal sequence, as `[length, heads, dim]`."""
    ahead = torch.arange(len(k), device=q.device) > torch.arange(len(k) - len(q), len(k), device=q.device)[:, None]
    heads, members = [], q.shape[1] // k.shape[1]
    for head, queries in enumerate(q.unbind(1)):
        scores = (queries @ k[:, head // members].T * q.shape[2] ** -0.5).masked_fill(ahead, -torch.inf)
        heads.append(scores.softmax(-1) @ v[:, head // members])
    return torch.stack(heads, 1)


def _plain_batch(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Tensor:
    return torch.stack([_plain_tokens(*one) for one in zip(q, k, v)])


def _by_head(function: Function) -> Function:
    return lambda q, k, v, *others: function(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), *others)


def against_our_own(device: str = "cuda", batch: int = 64, length: int = 4096) -> Iterator[Contest]:
    """Both sides read the same memory. The smaller sizes are for a test."""
    new = partial(normal, device=device)

    def integers(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    def prompts() -> list[Tensor]:
        qkv = new(2, length, 3, 16, _DIM)
        return [*qkv.unbind(2), qkv[:, :, 1:], qkv, integers(0, length, 2 * length)]

    def batched(function: Function, *picks: int) -> Function:
        return lambda *inputs: function(*(inputs[pick] for pick in picks), causal=True)

    def packed(function: Function, *picks: int) -> Function:
        sides = 1 if len(picks) == 1 else 2

        def call(*inputs: Tensor) -> Tensor:
            rows = (inputs[pick].flatten(0, 1) for pick in picks)
            return function(*rows, *[inputs[-1]] * sides, *[length] * sides, causal=True).view(inputs[0].shape)

        return call

    dense = _by_head(lambda q, k, v, *_: functional.attention(q, k, v, causal=True))
    sdpa = _by_head(lambda *qkv: functional.scaled_dot_product_attention(*qkv[:3], is_causal=True).transpose(1, 2))
    contenders = {"scaled_dot_product_attention": (sdpa, dense)}
    for kind, called, peer in (("", batched, dense), ("varlen_", packed, packed(functional.attention_varlen, 0, 1, 2))):
        for form, picks in (("", (0, 1, 2)), ("kvpacked_", (0, 3)), ("qkvpacked_", (4,))):
            name = f"flash_attn_{kind}{form}func"
            contenders[name] = called(getattr(flash_attn, name), *picks), peer
    for name, (ours, peer) in contenders.items():
        yield Contest(f"{name}, causal, length {length}", prompts, ours, peer, _plain_batch, 4 * 16 * length**2 * _DIM)

    def step() -> list[Tensor]:
        lengths = integers(*[length] * batch)
        return [new(batch, 1, _HEADS, _DIM), *new(2, batch, length, _KV_HEADS, _DIM), lengths, lengths - 1]

    def appending(q: Tensor, k: Tensor, v: Tensor, _: Tensor, before: Tensor) -> Tensor:
        return flash_attn.flash_attn_with_kvcache(q, k, v, *[q[:, :, :_KV_HEADS]] * 2, cache_seqlens=before)

    def reading(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, _: Tensor) -> Tensor:
        return flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths)

    def plain_appending(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Tensor:
        return _plain_batch(q, *(torch.cat([x[:, :-1], q[:, :, :_KV_HEADS]], 1) for x in (k, v)))

    decode = _by_head(lambda q, k, v, lengths, _: functional.attention_decode(q, k, v, lengths))
    name = f"flash_attn_with_kvcache, batch {batch} x {length} keys"
    yield Contest(name, step, reading, decode, _plain_batch)
    yield Contest(f"{name}, appending", step, appending, decode, plain_appending)


def chunked_prefill(
    page: int, device: str = "cuda", chunk: int = 512, keys: int = 32768, others: int = 63, their_keys: int = 4096
) -> Contest:
    """The peer has the same keys in two flat caches."""
    lengths = [their_keys] * others + [keys]

    def inputs() -> list[Tensor]:
        flat = normal(2, sum(lengths), _KV_HEADS, _DIM, device=device)
        order = torch.randperm(sum(lengths) // page, device=device)
        pages = flat.unflatten(1, (-1, page))[:, order.argsort()]
        table = torch.nn.utils.rnn.pad_sequence(list(order.split([n // page for n in lengths])), batch_first=True)
        integers = [0, *accumulate([1] * others + [chunk])], [0, *accumulate(lengths)], lengths[:-1]
        positions = table.int(), *(torch.tensor(x, dtype=torch.int32, device=device) for x in integers)
        return [normal(others + chunk, _HEADS, _DIM, device=device), *flat, *pages, *positions]

    def ours(q: Tensor, *rest: Tensor) -> Tensor:
        _, _, k, v, table, cu_q, cu_k, _ = rest
        return flash_attn.flash_attn_varlen_func(q, k, v, cu_q, cu_k, chunk, keys, causal=True, block_table=table)

    def apart(decode: Function, prefill: Function, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> list[Tensor]:
        caches = (x[:-keys].unflatten(0, (others, -1)) for x in (k, v))
        return [
            decode(q[:others, None], *caches, rest[-1]),
            prefill(q[None, others:], k[None, -keys:], v[None, -keys:]),
        ]

    def plain(*inputs: Tensor) -> Tensor:
        return torch.cat([x.flatten(0, 1) for x in apart(_plain_batch, _plain_batch, *inputs)])

    peer = partial(apart, _by_head(functional.attention_decode), _by_head(partial(functional.attention, causal=True)))
    name = f"{chunk} queries on {keys} keys beside {others} x {their_keys} decoding, pages of {page}"
    return Contest(name, inputs, ours, peer, plain)


def from_fp8(batch: int, keys: int, page: int | None, device: str = "cuda") -> Contest:
    """A copy of the keys reads and writes as many bytes as keys and values have together."""
    pages = batch * keys // (page or keys)

    def inputs() -> list[Tensor]:
        caches = normal(2, pages, _KV_HEADS, page or keys, _DIM, device=device).mul_(16).to(torch.float8_e4m3fn)
        lengths = torch.full((batch,), keys, dtype=torch.int32, device=device)
        table = torch.randperm(pages, dtype=torch.int32, device=device).view(batch, -1)
        # As bytes, which the check leaves as they are.
        return [normal(batch, _HEADS, 1, _DIM, device=device), *caches.view(torch.uint8), lengths, table]

    scale: Callable[[], Tensor] = cache(lambda: torch.tensor(1 / 16, device=device))

    def ours(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, table: Tensor) -> Tensor:
        k, v, pages = k.view(torch.float8_e4m3fn), v.view(torch.float8_e4m3fn), table if page else None
        return functional.attention_decode(q, k, v, lengths, block_table=pages, k_scale=scale(), v_scale=scale())

    def plain(q: Tensor, k: Tensor, v: Tensor, _: Tensor, table: Tensor) -> Tensor:
        k, v = (x[table].transpose(1, 2).flatten(2, 3) if page else x for x in (k, v))
        k, v = (x.view(torch.float8_e4m3fn).to(q.dtype) / 16 for x in (k, v))
        return plain_attention(q.view(batch, _KV_HEADS, -1, _DIM), k, v, causal=False).view(q.shape)

    name = f"fp8, batch {batch} x {keys} keys, {f'pages of {page}' if page else 'flat'}"
    return Contest(
        name, inputs, ours, lambda _, k, *__: k.clone(), plain, bytes_moved=2 * batch * keys * _KV_HEADS * _DIM
    )


CASES = list(against_our_own())
TRAINING_CASES: list[Case] = [
    *(AgainstBackends((4, 2048 // dim, 4096, dim), causal, 0.1) for dim in (64, 128) for causal in (False, True)),
    *(
        AgainstBackends((2, 8, 4096, 512), causal, backward=backward, backends=_WITH_MATH)
        for causal in (False, True)
        for backward in (False, True)
    ),
]
PREFILL_CASES = [chunked_prefill(page) for page in (16, 256)]
FP8_CASES = [from_fp8(batch, keys, page) for batch, keys in ((1, 131072), (64, 4096)) for page in (None, 64)]
