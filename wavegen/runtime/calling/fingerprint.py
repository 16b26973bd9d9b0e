"""The key under which a checked call is remembered: all that its checks and its launches depend on."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import is_grad_enabled

from wavegen.ir import boolean, f32, i32
from wavegen.ir.source import Parameter
from wavegen.runtime.block_mask import BlockMask
from wavegen.runtime.torch_link.eager import PLAIN_TENSORS

from .signature import ALIGNMENT, BEYOND_OFFSETS

_OPTIONS = frozenset({type(None), bool, int, float, str, torch.dtype})


def fingerprint(args: Iterable[Any], key: list[Any], only_plain: bool = False) -> list[int]:
    """Extend `key` by these tensors, masks and options, and give what it leaves out: the tensors' addresses.

    They are unchecked, so it may raise on bad ones. With `only_plain` it also does on a tensor that a subclass or
    autograd must see.
    """
    addresses = []
    for x in args:
        kind = type(x)
        if kind in _OPTIONS:
            key.append(x)
            continue
        if kind is BlockMask:
            key += BlockMask, x._bits is not None and x.shape
            x = x._stored
            kind = type(x)
        tracked = x.requires_grad and is_grad_enabled()
        if only_plain and (tracked or kind not in PLAIN_TENSORS):
            raise TypeError("not a plain tensor")
        address = x.data_ptr()
        addresses.append(address)
        held = address > BEYOND_OFFSETS or address != x.storage_offset() * x.itemsize
        key += kind, tracked, x.dtype, x.shape, x.stride(), x.device, x.is_neg(), address % ALIGNMENT if held else None
    return addresses


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`itemgetter`, but it gives a sequence for any number of places."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class KernelFingerprinter:
    """Sorts a kernel's arguments for the fingerprint. Its scalars stay out, since one plan serves all their values."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._tensors = picker([place for place, each in enumerate(parameters) if each.kind == "memory"])
        self._sizes = [place for place, each in enumerate(parameters) if each.kind == "size"]
        self._scalars = [place for place, each in enumerate(parameters) if each.kind == "scalar"]
        self._integers = [place for place in self._scalars if parameters[place].dtype == i32]
        codes = {f32: "d", i32: "q", boolean: "?", None: ""}
        self._pack = struct.Struct("".join(codes[parameters[place].dtype] for place in self._scalars)).pack

    def read(self, args: Sequence[Any], key: list[Any]) -> tuple[list[int], bytes]:
        """As `fingerprint`, and it also gives the scalars' bits."""
        addresses = fingerprint(self._tensors(args), key)
        for place in self._sizes:
            key += type(args[place]), args[place]
        if not self._scalars:
            return addresses, b""
        scalars = [args[place] for place in self._scalars]
        key += map(type, scalars)
        for place in self._integers:
            key.append(-(2**31) <= args[place] < 2**31)
        return addresses, self._pack(*scalars)
