"""The compiler's choice of tiles, against hand-picked ones and against `wg.autotune`."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from unittest import mock

import torch

import wavegen as wg
from examples.attention import attention as example_attention
from examples.gemm import gemm as example_gemm
from wavegen.ir.source import Schedule
from wavegen.language.kernel import Kernel

from . import attention, everyday, fused, gemm, rows
from .backward import backward_of, gradients_by_key_head
from .case import Contest, Result
from .everyday.case import Setup, giving, randn, unwritten
from .timing import Call, race_on_device

_SEED, _SIZES_OF_EACH = 0, 30


def opened(kernel: Kernel) -> Kernel:
    """With None for every tile but those of 1, which are part of a kernel's meaning, and with no options."""
    own = kernel._schedule
    grid, loop = (tuple((dim, 1 if tile == 1 else None) for dim, tile in pairs) for pairs in (own.grid, own.loop))
    return kernel._with_schedule(Schedule(grid, loop))


@contextmanager
def _with_open_tiles() -> Iterator[list[tuple[Kernel, tuple[Any, ...], dict[str, Any]]]]:
    """Each kernel that is called runs opened, and is listed as it was."""
    launches, call = [], Kernel.__call__

    def record(kernel: Kernel, *args: Any, **constants: Any) -> None:
        launches.append((kernel, args, constants))
        call(opened(kernel), *args, **constants)

    untaped = mock.patch("wavegen.functional._op._tape_key", return_value=None)
    with mock.patch.object(Kernel, "__call__", record), untaped:
        yield launches


@dataclass(frozen=True)
class AgainstHand:
    """Another benchmark's launches. `tiles` and `options` are the best that were found, for a kernel that has none."""

    name: str
    build: Callable[[], Setup]
    tiles: Mapping[str, int] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)

    def warm(self) -> None:
        for call in self.contenders():
            call()

    def measure(self) -> list[Result]:
        return [Result(self.name, *race_on_device(self.contenders()))]

    def contenders(self) -> list[Call]:
        """Once the result under the compiler's tiles is checked."""
        torch.manual_seed(0)
        setup = self.build()
        with _with_open_tiles() as launches:
            setup.check()
        sides = [
            [partial(pick(kernel), *args, **flags) for kernel, args, flags in launches] for pick in (opened, self._hand)
        ]
        return [partial(_in_turn, calls) for calls in sides]

    def _hand(self, kernel: Kernel) -> Kernel:
        return kernel._with_schedule(replace(kernel._schedule.retiled(self.tiles), **self.options))


@torch.no_grad()
def _in_turn(calls: list[Call]) -> None:
    for call in calls:
        call()


def _forward(case: Contest) -> Setup:
    inputs = case.inputs()
    return Setup(partial(case.ours, *inputs), case.reference, inputs)


def _backward(case: Contest) -> Setup:
    inputs = [*(qkv := case.inputs()), torch.randn_like(qkv[0])]
    return Setup(backward_of(case.ours, *inputs), gradients_by_key_head(case.reference), inputs)


_LARGE = {"M": 128, "N": 256, "K": 64}
# For the cases whose names start so.
_HAND_PICKED: dict[str, tuple[dict[str, int], dict[str, Any]]] = {
    "2048x": (_LARGE, {"cluster": 1}),
    "4096x": (_LARGE, {}),
    "8192x": (_LARGE, {}),
    "16x": ({"M": 16, "N": 64, "K": 256}, {}),
    "5000x": (_LARGE | {"N": 192}, {}),
    "bias, GELU": (_LARGE, {}),
    "SwiGLU": (_LARGE | {"N": 128}, {}),
    "sigmoid": ({"M": 128, "N": 128}, {}),
    "matmul 384 of 197x197": (_LARGE, {}),
    "matmul 384 of 197x64": ({"M": 256, "N": 128, "K": 64}, {"cluster": 1}),
}


def against_hand(name: str, build: Callable[[], Setup]) -> AgainstHand:
    return AgainstHand(name, build, *next((each for start, each in _HAND_PICKED.items() if name.startswith(start)), ()))


HAND_CASES = [
    *(against_hand(case.name, partial(_forward, case)) for case in (*gemm.CASES, *fused.CASES, *rows.CASES)),
    *(against_hand(f"attention, {case.name}", partial(_forward, case)) for case in attention.CASES),
    *(against_hand(f"backward, {case.name}", partial(_backward, case)) for case in attention.CASES[1::3]),
    *(against_hand(case.name.partition(",")[0], partial(case.build, "cuda", False)) for case in everyday.CASES),
]


@dataclass(frozen=True)
class AgainstTuned:
    """`build(kernel, device, extra)` makes the call, at a length that is longer by `extra`."""

    name: str
    kernel: Kernel
    build: Callable[[Kernel, str, int], Setup]

    def warm(self) -> None:
        """A search beside other processes would be noisy. So this one, at another length, only compiles."""
        self.build(wg.autotune(self.kernel), "cuda", 8).ours()

    def measure(self) -> list[Result]:
        ours, tuned = (self.build(kernel, "cuda", 0) for kernel in (self.kernel, wg.autotune(self.kernel)))
        ours.check()
        tuned.check()
        return [Result(self.name, *race_on_device([ours.ours, tuned.ours]), flops=ours.flops)]


def product(m: int, n: int, k: int, kernel: Kernel, device: str, extra: int) -> Setup:
    a, b, c = randn(device, m, k + extra), randn(device, n, k + extra), unwritten(device, m, n)
    return Setup(giving(c, kernel, a, b, c), lambda a, b: a @ b.T, [a, b], flops=2 * m * n * k)


def attend(heads: int, length: int, dim: int, causal: bool, kernel: Kernel, device: str, extra: int) -> Setup:
    q, k, v = (randn(device, 1, heads, length + extra, dim) for _ in range(3))
    out = unwritten(device, *q.shape)
    return Setup(
        giving(out, kernel, q, k, v, out, dim**-0.5, causal=causal),
        attention.head_by_head(partial(attention.plain_attention, causal=causal)),
        [q, k, v],
        flops=(2 if causal else 4) * heads * length**2 * dim,
    )


def _seeded_cases() -> Iterator[AgainstTuned]:
    generator = random.Random(_SEED)

    def length(least: int) -> int:
        """A multiple of 8 up to 8192, spread evenly over the logarithms."""
        return 8 * round(least / 8 * (8192 / least) ** generator.random())

    for _ in range(_SIZES_OF_EACH):
        m, n, k = length(16), length(256), length(256)
        yield AgainstTuned(f"gemm {m}x{n}x{k}", example_gemm, partial(product, m, n, k))
    for _ in range(_SIZES_OF_EACH):
        heads, keys = generator.choice((4, 8, 16, 32, 64)), length(256)
        dim, causal = generator.choice((64, 128, 256)), generator.random() < 0.5
        name = f"attention, {heads} heads, length {keys}, dim {dim}{', causal' if causal else ''}"
        yield AgainstTuned(name, example_attention, partial(attend, heads, keys, dim, causal))


TUNED_CASES = list(_seeded_cases())
